"""The checks that gpu_check.py runs. They need only the standard library."""
