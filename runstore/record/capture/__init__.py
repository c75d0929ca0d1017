"""What a run records unasked: where it came from, what it printed, and what it used."""
