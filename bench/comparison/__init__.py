"""What bench/compare runs. docs/performance.md gives the method."""
