"""Reading a run: its snapshot, its metadata, and which of its records are live."""
