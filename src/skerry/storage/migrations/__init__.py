"""Bringing data that an earlier release stored forward to the current formats."""
