"""Saving and restoring the registered objects of an open run."""
