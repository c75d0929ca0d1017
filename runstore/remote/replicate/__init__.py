"""Copying runs from one store to another, for `push` and `pull`."""
