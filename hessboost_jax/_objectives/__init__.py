"""Gradients, starting values, links and metrics."""
