"""The process, the machine and its files, and workarounds for XLA and other libraries."""
