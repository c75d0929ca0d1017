"""Configs: from objects and files to plain data, and back."""
