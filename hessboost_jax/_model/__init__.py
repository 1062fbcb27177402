"""The model type: prediction, traversal, validation and merging of key spaces."""
