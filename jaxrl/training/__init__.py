"""The compiled loop: collection, learning, evaluation and seeds."""
