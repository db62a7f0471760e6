"""Classes, numeric targets and groups from a table with one row for each file."""
