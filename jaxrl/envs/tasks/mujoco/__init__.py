"""Gymnasium's MuJoCo tasks, and the physics that steps them."""
