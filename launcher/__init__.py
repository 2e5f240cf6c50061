"""Runs cases on a backend, and leaves a folder for each."""
