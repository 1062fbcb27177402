"""The settings of a run: static in `Config`, traced in `Hyper`."""
