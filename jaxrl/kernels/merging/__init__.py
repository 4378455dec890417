"""Rewrites a traced program, so that XLA compiles and launches far fewer kernels for it."""
