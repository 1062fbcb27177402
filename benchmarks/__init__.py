"""Comparisons with other boosting libraries: `benchmarks.speed` and `benchmarks.accuracy`."""
