"""Leaves of every sort, split into the dense arrays that a transfer takes."""
