"""Charts of curves, for a notebook and for a terminal."""
