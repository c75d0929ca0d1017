"""The reading side: the run cache, the SQL views, and the tables that are built on them."""
