"""Held-out loss beside LightGBM's on real data. Run `python -m benchmarks.accuracy --help`."""
