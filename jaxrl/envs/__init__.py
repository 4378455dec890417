"""Built-in environments, adapters and wrappers."""
