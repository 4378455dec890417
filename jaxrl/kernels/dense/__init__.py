"""The CPU's kernel for a stack of dense layers."""
