"""The SQL views, in DuckDB and in other engines."""
