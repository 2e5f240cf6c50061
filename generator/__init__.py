"""Reads and checks a manifest, expands it to a plan, and renders the plan as a workflow."""
