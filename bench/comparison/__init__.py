"""What bench/compare runs. docs/comparison.md gives the method."""
