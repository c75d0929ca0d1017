"""Copying runs between stores, in folders and in object storage."""
