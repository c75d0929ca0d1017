"""The kinds of logged value that are neither numbers nor text."""
