"""Training from the host: one preparation of a run, padding, checkpoints, `fit` and `cross_validate`."""
