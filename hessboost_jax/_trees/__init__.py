"""The model type, the grower and prediction."""
