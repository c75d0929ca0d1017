"""Logs that are made of rows, in CSV or JSON, and the layouts in which tools write them."""
