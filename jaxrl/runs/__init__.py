"""One run: training, resuming, and its result."""
