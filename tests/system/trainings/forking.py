"""Scripts as forks of one process, because importing a framework takes far longer than they do."""

import atexit
import gc
import importlib
import os
import signal
import sys
import traceback
import warnings
from pathlib import Path

import runstore
from tests.support import Remote

KILLED = -signal.SIGKILL
STOPPED = 3
ERRORS = Path("errors.txt")

_stops = False


class Scripts:
    """Runs the functions of one module, each in a process of its own. Checks the exit code."""

    def __init__(self, module, **environment):
        self._module, self._parent = f"tests.system.trainings.{module}", Remote()
        self._parent("from tests.system.trainings.forking import run_ranks")
        self._parent("import os; os.environ.update(environment)", environment=environment)

    def __call__(self, function, ranks=1, ending=0, **arguments):
        place = {"cwd": os.getcwd(), "store": os.environ["RUNSTORE_DIR"], "ranks": ranks}
        place["stops"] = ending == STOPPED
        call = "run_ranks(module, function, arguments, **place)"
        code = self._parent(
            call, module=self._module, function=function, arguments=arguments, place=place
        )
        assert code == ending, ERRORS.exists() and ERRORS.read_text()

    def close(self):
        self._parent.kill()


def points(store, run):
    return store.metrics(runs=run).select("key", "step", "value", "rank").rows()


def die():
    """Be killed, or in a script that is to end with STOPPED, ask the run to stop."""
    if not _stops:
        os.kill(os.getpid(), signal.SIGKILL)
    elif os.environ.get("RANK", "0") == "0":
        runstore.open().stop("r")


def run_ranks(module, function, arguments, cwd, store, ranks, stops=False):
    global _stops
    _stops = stops
    os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", RUNSTORE_DIR=store)
    os.chdir(cwd)
    script, children = getattr(importlib.import_module(module), function), []
    gc.freeze()  # or each fork would spend a second on going through all that is imported
    rendezvous = os.path.join(cwd, f"rendezvous-{os.urandom(4).hex()}")
    for rank in range(ranks):
        if not (pid := os.fork()):
            if ranks > 1:
                _join(rank, ranks, rendezvous)
            _run(script, arguments)
        children.append(pid)
    codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children]
    return max(codes, key=abs)


def _join(rank, ranks, file):
    import torch.distributed

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    torch.distributed.init_process_group("gloo", f"file://{file}", rank=rank, world_size=ranks)


def _run(script, arguments):
    code = 0
    try:
        warnings.filterwarnings("error", message="runstore: ")
        script(**arguments)
    except SystemExit as error:
        code = error.code or 0
    except BaseException as error:
        sys.last_value, code = error, 1
        with ERRORS.open("a") as file:
            traceback.print_exc(file=file)
    finally:
        atexit._run_exitfuncs()
        os._exit(code)
