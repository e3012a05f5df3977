"""Gradients that skip frozen work. This package is the only one that reads jaxprs."""
