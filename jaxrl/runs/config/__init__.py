"""From what a user asks for to a run's settings, and back from their stored form."""
