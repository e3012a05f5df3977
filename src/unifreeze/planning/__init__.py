"""Spec and view together: which group owns each leaf or slice, and by which rule."""
