"""Which devices are shared among claims, and in what shape."""
