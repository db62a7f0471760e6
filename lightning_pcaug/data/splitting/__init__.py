"""Splits, and the detection of shapes that cross them."""
