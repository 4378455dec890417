"""Metric logging: the progress display, `metrics.jsonl`, TensorBoard and W&B."""
