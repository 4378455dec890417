"""Environments that Python steps: Gymnasium's and Atari."""
