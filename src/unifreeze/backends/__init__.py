"""The registry of backends. This package is the only one that knows any framework."""
