"""Flax modules, and the checks on those that users hand in."""
