"""What Brax's and Playground's adapters share: the step's kernel, and the model's fields."""
