"""A run's checkpoints: finding, scoring, loading and keeping them."""
