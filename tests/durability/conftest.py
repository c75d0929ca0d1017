import os
import shutil
import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def scratch(tmp_path):
    """A folder for thousands of small stores: in memory, where there is such a file system."""
    in_memory = os.access("/dev/shm", os.W_OK)
    path = Path(tempfile.mkdtemp(prefix="runstore-", dir="/dev/shm" if in_memory else tmp_path))
    yield path
    shutil.rmtree(path)
