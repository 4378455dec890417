"""A run's configuration: config files, presets, resolution, and the stored form."""
