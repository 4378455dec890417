"""Dynamical systems that a controller must keep in a safe set."""
