"""One tree from gradients: quantising, the frontier, the best split, the gain and leaf values."""
