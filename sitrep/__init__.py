"""Collects results, measures, judges and explains them, and writes the reports."""
