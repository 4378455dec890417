"""Parts that join any agent for which they make sense."""
