"""Training under a plan: the optimizer, partitions, stages, and optimizer and layer state."""
