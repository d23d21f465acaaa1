"""Regions of gridded fields, and the examples and score sums that are built from them."""
