"""What the events of a run add up to: replay, supersession, Parquet and compaction."""
