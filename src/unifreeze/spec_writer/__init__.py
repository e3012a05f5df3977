"""Writing a short spec that has a given effect on a model."""
