import pytest

from runstore.remote.backends import cache, endpoints
from runstore.remote.backends.backend import Folder


@pytest.fixture(autouse=True)
def values_have_blobs(arrays_in_blobs):
    """Copying blobs is much of what these tests are about."""


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """The URL of a bucket that lies in a folder. tests/system has these tests with a real one."""

    def backend_at(address, real=endpoints.backend_at):
        if not isinstance(address, str):
            return real(address)
        backend = Folder(tmp_path / "bucket")
        backend.name = address
        return backend

    monkeypatch.setattr(endpoints, "backend_at", backend_at)
    monkeypatch.setattr(cache, "FRESH", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return "s3://bucket/prefix"


@pytest.fixture(params=["folder", pytest.param("bucket", marks=pytest.mark.slow)])
def dest(request, tmp_path):
    return tmp_path / "dest" if request.param == "folder" else request.getfixturevalue("bucket")


@pytest.fixture
def backend(tmp_path):
    return Folder(tmp_path / "files")
