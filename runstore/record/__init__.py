"""The writing side: opening a run, logging, checkpoints and the end of an attempt."""
