"""Which piece of one model is which of another, by names and by `rename`."""
