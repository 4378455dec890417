"""Other libraries' environments, with a file for each family."""
