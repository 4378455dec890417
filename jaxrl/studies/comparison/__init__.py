"""Comparisons of finished runs: tables, aggregates over tasks, and figures."""
