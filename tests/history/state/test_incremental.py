"""Going on from an earlier result gives what starting from the beginning gives."""

import random

import pytest

from runstore.history.format import parquet
from runstore.history.state import assembly
from runstore.history.state.assembly import Assembly
from runstore.history.state.metadata import RunMetadata
from runstore.history.state.reader import RunReader
from tests.history.state.histories import History, answers


@pytest.mark.parametrize("recent", [1, assembly.RECENT])
def test_metadata_and_assembly_do_not_depend_on_when_the_logs_were_read(monkeypatch, recent):
    monkeypatch.setattr(assembly, "RECENT", recent)
    went_on = 0
    for seed in range(100 * recent, 100 * recent + 12):
        history, metadata, assembled = History(random.Random(seed)), RunMetadata({}), None
        for turn in range(40):
            entries = history.go_on()
            if turn % 5:
                metadata = metadata.extended(history.logs, entries)
            else:  # as after a compaction
                metadata = RunMetadata.of(history.logs, history.entries, metadata)
            earlier, assembled = assembled, Assembly(metadata, assembled)
            went_on += bool(earlier) and assembled._events_after(earlier) is not None
            full = RunMetadata.of(history.logs, history.entries)
            assert answers(metadata, assembled) == answers(full, Assembly(full)), seed
    assert went_on > 150


def test_scores_at_some_steps_are_those_at_all_and_later_saves_read_no_part(
    init, root, monkeypatch
):
    draw = random.Random(0)
    for first in (0, 20):
        with init(maximize="acc") as run:
            for step in range(first, first + 20):
                run.log({"acc": draw.random()}, step=draw.choice([step, step, step // 2]))
                if step % 3 == 0:
                    run.checkpoint(step)
    init().log({"acc": 1}, step=39)
    every, records = (RunReader(root, run.id).read().records for _ in range(2))
    assert len(every.scores) > 6
    for _ in range(20):
        steps = draw.sample(range(0, 40, 3), 2)
        some = records.scores_at(steps)
        assert list(map(some.get, steps)) == list(map(every.scores.get, steps))
    monkeypatch.setattr(parquet, "read_rows", None)
    assert records.scores_at([*steps, 50]) == some
