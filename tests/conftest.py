import gc
import itertools
import os
import signal

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

import runstore
from runstore.record.process import exits
from runstore.storage.blobs import Blobs
from runstore.storage.pins import BlobWriter
from tests.support import Remote

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, max_examples=60, **_COMMON)
settings.register_profile("long", max_examples=1000, **_COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))
if settings().derandomize:
    # It also draws the constants of our modules, and earlier tests decide which are imported.
    providers._get_local_constants = lambda: providers._local_constants

# A shell's background job ignores Ctrl-C, and so would the processes that the tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The tests have a process for each core already, and idle threads of torch and NumPy spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# With no credentials to be found, boto3 asks nobody. A test that has a server brings its own.
for _name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[_name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    BOTO_CONFIG=os.devnull,
)


def pytest_collection_finish():
    """Spare the collector, and the search for unregistered modules, all that has been imported."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """Do the same for what earlier modules have imported and cached."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """Each test has a working directory and a default store of its own."""
    path = tmp_path / "store"
    path.mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RUNSTORE_DIR", str(path))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    # Most tests tell attempts apart by logging other values in each.
    monkeypatch.setenv("RUNSTORE_CHECK_RESUME", "0")
    for variable in ("RUNSTORE_RUN_ID", "RUNSTORE_NOTIFY", "RANK", "WORLD_SIZE"):
        monkeypatch.delenv(variable, raising=False)
    yield path
    for run in list(exits._open):
        run._watcher.stop()
        if writer := getattr(run._recorder, "_writer", None):
            writer.close("the test is over")
        exits.release(run)


@pytest.fixture
def checking(root, monkeypatch):
    """Resumes are checked, as they are by default. Scripts that are right must get no warning."""
    monkeypatch.delenv("RUNSTORE_CHECK_RESUME")


@pytest.fixture
def arrays_in_blobs(monkeypatch):
    """Even the smallest array that this process logs gets blobs, as a large one does."""
    monkeypatch.setattr("runstore.values.state.inline.MAX_BYTES", 0)


@pytest.fixture
def all_stores_large(monkeypatch):
    """Every store is large enough for a reference index, which is stored after each change."""
    for name, value in (("MIN_RUNS", 0), ("STALE_RUNS", 1)):
        monkeypatch.setattr(f"runstore.history.maintenance.reference_index.{name}", value)


@pytest.fixture
def before(monkeypatch):
    """Have something happen just before the next call of a function."""

    def arrange(owner, name, happening):
        def once(*arguments, real=getattr(owner, name)):  # noqa: B008
            monkeypatch.setattr(owner, name, real)
            happening()
            return real(*arguments)

        monkeypatch.setattr(owner, name, once)

    return arrange


@pytest.fixture
def init():
    return lambda **arguments: runstore.init(
        **{"id": "r", "quiet": True, "capture": False, **arguments}
    )


@pytest.fixture
def run(init):
    return init()


@pytest.fixture
def resume(init):
    """Train, save and train on. Then do the same from the checkpoint, with other fresh objects.

    It returns what `train` gave in the end, for the unbroken training and for the resumed one.
    """

    def both(build, train):
        with init() as run:
            run.register(**(objects := build(0)))
            train(**objects)
            run.checkpoint(1)
            expected = train(**objects)
        with init() as run:
            run.register(**(objects := build(1)))
            assert run.restore() == 1
            return expected, train(**objects)

    return both


@pytest.fixture
def store(root):
    return runstore.open(root)


@pytest.fixture
def blobs(root):
    return Blobs(root, "state")


@pytest.fixture
def blob_writer(blobs, tmp_path):
    """Makes a new hold on `blobs`, outside any run."""
    pins = (tmp_path / f"{number}.pin" for number in itertools.count())
    return lambda: BlobWriter(blobs, next(pins))


@pytest.fixture
def spawn(root):
    """Start a process. With arguments, even none but `id`, it opens a run as `run`."""
    started = []

    def start(**arguments):
        started.append(Remote())
        started[-1]("root = path", path=root)
        return started[-1].init(store=root, **arguments) if arguments else started[-1]

    yield start
    for process in started:
        process.kill()


@pytest.fixture(params=["in the log", "compacted"])
def maybe_compact(request, store):
    """Leave what was logged in the log, or compact it: either must read the same."""

    def settled():
        if request.param == "compacted":
            store.compact()
        return store

    return settled
