"""State as trees of arrays, and those trees in blobs."""
