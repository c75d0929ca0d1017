"""What people do to a real Jupyter kernel: run a cell again, interrupt it, and restart it."""

import pytest
from jupyter_client.manager import start_new_kernel

from tests.support import HANG, curve, wait_until

SETUP = """
import runstore
run = runstore.init(id="r")
run.register(state=(state := {"sum": 0}))
"""
TRAIN = """
for step in range(run.restore() + 1, {last} + 1):
    state["sum"] += step
    run.log(state, step)
    if step % 5 == 0:
        run.checkpoint(step)
"""


class Kernel:
    def __init__(self):
        self.manager, self._client = start_new_kernel(startup_timeout=HANG)

    def start(self, code, cell=None):
        """Send a cell as JupyterLab does, with its id."""
        content = {"code": code, "silent": False, "store_history": True, "stop_on_error": False}
        metadata = {"cellId": cell} if cell else {}
        message = self._client.session.msg("execute_request", content, metadata=metadata)
        self._client.shell_channel.send(message)
        self._sent = message["header"]["msg_id"]

    def error(self):
        """Wait for the cell's end. Returns its exception as text, or None."""
        reply = self._client.get_shell_msg(timeout=HANG)
        if reply["parent_header"]["msg_id"] != self._sent:
            return self.error()
        content = reply["content"]
        return None if content["status"] == "ok" else f"{content['ename']}: {content['evalue']}"

    def __call__(self, code, cell=None):
        self.start(code, cell)
        assert self.error() is None

    def restart(self, now):
        self.manager.restart_kernel(now=now)
        self._client.wait_for_ready(HANG)

    def close(self):
        self._client.stop_channels()
        self.manager.shutdown_kernel(now=True)


@pytest.fixture
def kernel(tmp_path, monkeypatch, checking):
    for variable in ("HOME", "IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    kernel = Kernel()
    kernel.manager.shutdown_wait_time = HANG
    kernel("import runstore, warnings; warnings.simplefilter('error', runstore.RunstoreWarning)")
    yield kernel
    kernel.close()


def sums(last):
    return [(step, step * (step + 1) / 2) for step in range(1, last + 1)]


def statuses(store):
    return store.sql("select status from attempts order by started_at")["status"].to_list()


def test_the_init_cell_can_be_run_again_and_resumes(kernel, store):
    for cell, last in (("a", 7), ("a", 12), ("a copy", 20)):
        kernel(SETUP, cell)
        kernel(TRAIN.format(last=last))
    assert (curve("sum"), statuses(store)) == (sums(20), ["finished", "finished", "running"])
    kernel("run = runstore.init(id='r', resume='overwrite')")
    assert (curve("sum"), statuses(store)) == ([], ["running"])
    for refused in ("id='r', resume='never'", "'another project', id='r'"):
        kernel.start(f"runstore.init({refused})")
        assert "'r'" in kernel.error()
    kernel("runstore.init(id='r', resume='attach').finish(); run.log({'still open': 1})")
    kernel.start("a, b = runstore.init(id='twice'), runstore.init(id='twice')")
    assert "is open in this process" in kernel.error()


def test_a_cell_with_no_id_ends_the_run_that_it_opened_before_and_no_other(kernel, store):
    kernel("other = runstore.init(name='other'); kept = []", "first")
    for name in ("old", "edited"):
        kernel(f"run = runstore.init(name={name!r})", "second")
    for _ in range(2):
        kernel("a, b = runstore.init(name='pair'), runstore.init(name='pair')")
        kernel("kept.append(runstore.init(name='kept'))", "third")
    running = store.runs(status="running")["name"]
    assert sorted(running) == ["edited", "kept", "kept", "other", "pair", "pair"]
    assert sorted(store.runs(status="finished")["name"]) == ["old", "pair", "pair"]


def test_a_frameworks_logger_from_an_earlier_cell_can_be_used_again(kernel):
    kernel("from runstore.integrations.opening import LazyRun")
    kernel("old = LazyRun(None, {'id': 'r'}); old.log({'x': 1}, 1)")
    kernel("new = LazyRun(None, {'id': 'r'}); new.log({'x': 2}, 2)")
    kernel("old.log({'x': 3}, 3)")
    assert curve("x") == [(1, 1), (2, 2), (3, 3)]


def test_training_goes_on_after_an_interrupt_wherever_it_strikes(kernel, store):
    def last_step():
        return store.sql("select coalesce(max(step), 0) from checkpoints").item()

    kernel(SETUP)
    for _ in range(5):
        before = last_step()
        kernel.start(TRAIN.format(last=10**9))
        wait_until(lambda: last_step() > before)  # noqa: B023
        kernel.manager.interrupt_kernel()
        assert kernel.error().startswith("KeyboardInterrupt")
    kernel(TRAIN.format(last=(last := last_step() + 12)) + "run.finish()")
    assert (curve("sum"), statuses(store)) == (sums(last), ["finished"])


@pytest.mark.parametrize(("is_killed", "status"), [(False, "finished"), (True, "crashed")])
def test_a_new_kernel_resumes_the_run(kernel, store, is_killed, status):
    kernel(SETUP + TRAIN.format(last=7))
    kernel.restart(now=is_killed)
    assert (curve("sum"), statuses(store)) == (sums(7), [status])
    kernel(SETUP + TRAIN.format(last=12))
    assert curve("sum") == sums(12)
    assert store.sql("select step, verdict from resumes").rows() == [(5, "identical")]
