"""The common path view of a model: its leaves, numbered families, kinds, blocks and head."""
