"""Bytes on disk: the calls that change files, the layout, the write-ahead log and the blobs."""
