"""Which controller works, and on what next. Nothing here knows about GPUs."""
