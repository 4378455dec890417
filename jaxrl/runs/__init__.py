"""Whole runs: configuration, the driver, progress, folders and pictures."""
