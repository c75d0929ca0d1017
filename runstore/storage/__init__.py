"""Bytes on disk: the file-system seam, the layout, the write-ahead log and the blobs."""
