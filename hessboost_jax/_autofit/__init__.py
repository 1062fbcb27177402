"""`autofit`: a portfolio of settings races on several folds, and the best of them become one model."""
