"""What a spec will do to a run, and what it has done."""
