"""Batches of environments that Python steps, in this process or in workers."""
