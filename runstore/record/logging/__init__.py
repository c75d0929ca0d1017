"""What `log()`, the meters and `save()` do with their arguments."""
