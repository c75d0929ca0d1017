"""Other tools' files into runs: a reader for each format, and one writer of ordinary events."""
