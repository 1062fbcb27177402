"""Arithmetic that gives the same bits on every device. Imports nothing else from this package."""
