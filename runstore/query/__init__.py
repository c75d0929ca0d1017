"""The reading side: the store, its SQL views and its frames."""
