"""Renders MuJoCo episodes. The renderer's subprocess imports these modules, so none imports JAX."""
