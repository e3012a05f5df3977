"""Adapters in the folders that PEFT reads and writes."""
