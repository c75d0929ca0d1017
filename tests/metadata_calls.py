"""Counting the calls that are round trips on a network file system."""

import os
from contextlib import ExitStack, contextmanager
from unittest.mock import patch


@contextmanager
def metadata_calls(root):
    """Gives a list that gets each path under `root` that any thread opens, lists or stats."""
    paths = []

    def counting(call):
        def counted(path, *arguments, **options):
            if str(path).startswith(str(root)) or options.get("dir_fd") is not None:
                paths.append(str(path))
            return call(path, *arguments, **options)

        return counted

    with ExitStack() as stack:
        for name in ("access", "listdir", "lstat", "open", "scandir", "stat"):
            stack.enter_context(patch.object(os, name, counting(getattr(os, name))))
        yield paths
