"""The array operations of tree boosting, each as XLA and as a Pallas kernel with the same signature and results.

This package knows arrays only and is internal to hessboost_jax: its names can change in any release.
"""
