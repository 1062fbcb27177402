"""How far a label may lie from its prediction: quantiles of a distribution, and conformal intervals."""
