"""The state of live objects as trees of arrays, and those trees in blobs."""
