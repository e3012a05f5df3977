"""A spec for one model, said for the same architecture in another framework."""
