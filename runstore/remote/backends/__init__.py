"""The places where another store may lie: a folder, or a bucket."""
