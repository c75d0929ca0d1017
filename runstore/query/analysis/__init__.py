"""The ready-made tables and curves, which are built on the views."""
