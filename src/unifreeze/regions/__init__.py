"""Sets of elements of one array, and arithmetic on them. It knows no model and no spec."""
