"""One open attempt: claiming its log, writing to it, and syncing it to a remote."""
