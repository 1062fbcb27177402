"""`autofit` beside the defaults of other boosters, on real tables."""
