"""Rounds of boosting: the state, the step and the loops around it."""
