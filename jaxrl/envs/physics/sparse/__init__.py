"""MJX's step, rearranged so that a kernel spends nothing on contacts that no lane has."""
