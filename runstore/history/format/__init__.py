"""The forms in which a run's events are stored: segments, Parquet parts and commits."""
