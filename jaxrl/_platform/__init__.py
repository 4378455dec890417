"""Workarounds for XLA and for other libraries, which users' code must never notice."""
