"""Loads finished runs, pools their replicates, and ranks them. Imports no torch."""
