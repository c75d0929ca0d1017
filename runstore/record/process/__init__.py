"""The process around a run: its rank, signals, threads, children and exit."""
