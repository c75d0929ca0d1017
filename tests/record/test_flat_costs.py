"""Late in a run, a call does as much work as early. Work is counted in calls of functions."""

import sys

from runstore import Keep
from tests.support import weights


def calls_in(work, *arguments):
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(note)
    try:
        work(*arguments)
    finally:
        sys.setprofile(None)
    return count


def test_a_checkpoint_costs_what_is_kept(init, store):
    run, state, calls = init(keep=Keep(last=2, best=1, every=1000), maximize="acc"), {}, []
    run.register(state=state)
    for step in range(1, 51):
        state["w"] = weights(step)
        run.log({"acc": -step}, step=step)
        run.config["epoch"] = step
        run.edit(notes=f"at {step}")
        calls.append(calls_in(run.checkpoint, step))
        assert len(run._recorder.read().assembly.loadable) <= 3
    assert min(calls[-6:]) < 1.05 * min(calls[8:14])
