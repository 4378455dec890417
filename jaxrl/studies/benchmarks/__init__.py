"""Benchmarks: several algorithms on several tasks, as a tree of run folders."""
