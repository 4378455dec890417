"""Agents: settings with pure `init`, `act`, `observe` and `update` functions."""
