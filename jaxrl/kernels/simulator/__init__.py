"""Compiles a function of one environment's small arrays into one kernel for all environments."""
