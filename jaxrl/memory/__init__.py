"""Where transitions wait between collection and learning."""
