"""The process that keeps an open run in step with its remote."""
