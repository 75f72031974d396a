"""Counts of what a GPU step does, taken without a GPU."""
