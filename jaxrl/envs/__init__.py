"""Environments: the registry, batches, wrappers and randomisation."""
