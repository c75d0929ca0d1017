"""The write-ahead log: its frames, its one writer, and that writer's lease."""
