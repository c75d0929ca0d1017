"""The folder that `install` puts on PYTHONPATH. All in it can be imported by its bare name."""
