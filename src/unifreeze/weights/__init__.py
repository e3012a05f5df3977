"""Carrying weights between models, and checkpoint files."""
