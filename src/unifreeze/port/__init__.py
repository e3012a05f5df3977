"""A spec from one model to another, and from other tools' freeze settings."""
