"""Jinja templates. They lay out; Python decides."""
