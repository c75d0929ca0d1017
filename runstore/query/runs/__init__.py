"""Reading single runs: their results, events and files."""
