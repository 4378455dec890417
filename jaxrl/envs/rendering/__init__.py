"""Pictures of a MuJoCo model in motion. A renderer's process imports these, so none has JAX."""
