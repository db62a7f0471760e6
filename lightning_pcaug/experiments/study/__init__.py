"""Studies: each variant is trained and scored with each seed, and the runs are compared."""
