"""A small training whose values follow from their steps, and checks of what a store has of it."""

from dataclasses import dataclass

import numpy as np
import PIL.Image

import runstore
from runstore.history.checkpoints import results
from runstore.history.checkpoints.catalog import Catalog
from runstore.history.maintenance.reachability import Reachability
from runstore.history.maintenance.reference_index import IndexFolder, ReferenceIndex
from runstore.history.state.reader import RunReader
from runstore.storage import layout
from runstore.storage.blobs import Blobs

MEDIA_EVERY = 3  # steps


def loss_at(step):
    """Lowest at step 4, so that the best checkpoint is not the last."""
    return abs(step - 4) + 0.25


def values_at(step):
    values = {"loss": loss_at(step), "note": f"step {step} " * 40}
    if step % MEDIA_EVERY == 0:
        values["array"] = np.full(4 if step % 2 else 1000, step)  # in its event, or in blobs
        values["image"] = PIL.Image.new("L", (2, 2), step % 256)
    return values


def state_at(step):
    """Each width gets a blob of its own, so all checkpoints share the frozen one."""
    return {"weights": np.full(8, step, np.float32), "frozen": np.arange(8, dtype=np.int64)}


def is_same(found, expected):
    if isinstance(expected, dict):
        return found.keys() == expected.keys() and all(
            is_same(found[key], value) for key, value in expected.items()
        )
    return np.array_equal(found, expected)


@dataclass(frozen=True)
class Promised:
    """What the calls that have returned say of one run. None leaves it open."""

    exists: bool | None = None
    steps: int = 0  # those from 1 to here are live
    at_most: int = 0  # no later step is
    last: int = 0  # there is a checkpoint at this step or a later one
    best: int | None = None
    status: str | None = None
    name: str | None = None
    files: tuple[str, ...] = ()


@dataclass
class Found:
    """What a store has of a run, all of it read and compared with what was logged."""

    steps: dict[str, list[int]]  # by key
    checkpoints: list[int]
    best: int | None
    status: str
    name: str | None
    files: list[str]
    damage: list[str]

    @classmethod
    def of(cls, root, run_id, generation=None):
        if not (run := RunReader(root, run_id, generation).read()):
            return None
        assert all(attempt.started for attempt in run.metadata.opened)
        steps = {}
        for key in values_at(0):
            history = results.history(run, key, rank=0)
            steps[key] = sorted(step for step, _ in history)
            for step, value in history:
                assert is_same(value, values_at(step)[key]), f"{key} is wrong at step {step}"
        catalog = Catalog(run)
        for checkpoint in catalog.all:
            assert is_same(checkpoint.load()["state"], state_at(checkpoint.step)), checkpoint
        for name, (_, saved) in run.metadata.files.items():
            assert b"".join(map(run.blobs.get, saved.blobs)) == name.encode()
        for attempt in run.metadata.attempts.values():
            if inspected := attempt.inspected:
                assert all(map(run.blobs.get, [inspected.details, *inspected.source]))
        return cls(
            steps,
            [checkpoint.step for checkpoint in catalog.all],
            next((checkpoint.step for checkpoint in catalog.ranked), None),
            run.status,
            run.metadata.name,
            list(run.metadata.files),
            run.damage_reports(),
        )

    @property
    def last(self):
        return max(self.checkpoints, default=0)


def check(found, promised, *, in_order=True):
    """Unless the disk wrote `in_order`, what was not promised may have gaps, which are reported."""
    assert promised.exists in (None, bool(found)), "it is back" if found else "it is gone"
    if not found:
        return
    sure = max(promised.steps, found.last)  # a checkpoint never outlives what led to it
    for key, steps in found.steps.items():
        top = max([sure, *steps]) if in_order else sure
        whole = [step for step in range(1, top + 1) if key in values_at(step)]
        assert [step for step in steps if step <= top] == whole, f"{key} has the steps {steps}"
        assert len(set(steps)) == len(steps), f"{key} has a step twice"
        assert max(steps, default=0) <= promised.at_most, f"{key} has superseded steps"
    assert not (in_order and found.damage), found.damage
    assert found.last >= promised.last, f"the checkpoints are {found.checkpoints}"
    assert promised.best in (None, found.best)
    assert promised.best in (None, *found.checkpoints)
    assert promised.status in (None, found.status)
    assert promised.name in (None, found.name)
    assert set(promised.files) <= set(found.files)


def resume(root, run_id, **arguments):
    """Returns the open run, its registered state, and the restored step."""
    arguments = {"minimize": "loss", "quiet": True, "capture": False, **arguments}
    run, state = runstore.init(id=run_id, store=root, **arguments), state_at(0)
    run.register(state=state)
    step = run.restore()
    assert is_same(state, state_at(step))
    return run, state, step


def check_index(root):
    """The reference index and its change flags must cover all that each run needs."""
    reachability = Reachability(Blobs(root, "state"))
    index = ReferenceIndex(IndexFolder(root), reachability)
    if index._take_in_flags():
        for run_id in set(layout.run_ids(root)) - index._index.unsettled:
            listed = np.frombuffer(index._index.needs.get(run_id, b""), "<u8")
            assert np.isin(reachability.of_run(run_id).prefixes, listed).all(), run_id
