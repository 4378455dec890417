"""Statistics, plots and videos of results."""
