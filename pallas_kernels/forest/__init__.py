"""The walk from a tree's root to each row's leaf."""
