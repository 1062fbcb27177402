"""Compiled programs: a bounded number in memory, more on disk, and the threads that feed them."""
