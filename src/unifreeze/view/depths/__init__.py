"""How deep in a model each layer lies, from the stem to the head."""
