"""Learning curves and maps of goals."""
