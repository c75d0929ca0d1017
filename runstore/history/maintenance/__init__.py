"""Changing a store from outside a run: compaction, edits, forks, deletion and `gc`."""
