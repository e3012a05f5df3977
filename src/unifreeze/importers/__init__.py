"""Specs from masks, from PyTorch's flags and groups, and from other tools' settings."""
