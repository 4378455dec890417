"""The default Flax networks, and the checks on custom ones."""
