from tests.support import python

FORKING = """
import gc, os, signal, sys
import runstore

with runstore.init(quiet=True, capture=False) as run:
    run.log({"a": 3})
gc.disable()
store, garbage = runstore.open(), [runstore.open(), runstore.open().duckdb()]
garbage.append(garbage)
store.sql("from metrics"), garbage[0].sql("from metrics")
del garbage
if not (pid := os.fork()):
    signal.alarm(120)
    gc.collect()
    assert store.sql("select value from metrics").item() == 3
    sys.exit()
print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""


def test_a_child_collects_queries_and_exits_after_its_parent_has_queried():
    """Freeing the parent's database would crash it, and using that would hang."""
    assert python(FORKING).stdout == "0\n"
