"""Going on from an earlier result gives what starting from the beginning gives."""

import random

import pytest

from runstore.history.state import assembly
from runstore.history.state.assembly import Assembly
from runstore.history.state.metadata import RunMetadata
from tests.history.state.histories import History, answers


@pytest.mark.parametrize("recent", [1, assembly.RECENT])
def test_metadata_and_assembly_do_not_depend_on_when_the_logs_were_read(monkeypatch, recent):
    monkeypatch.setattr(assembly, "RECENT", recent)
    went_on = 0
    for seed in range(100 * recent, 100 * recent + 12):
        history, metadata, assembled = History(random.Random(seed)), RunMetadata({}), None
        for _ in range(40):
            entries = history.go_on()
            metadata = metadata.extended(history.logs, entries)
            earlier, assembled = assembled, Assembly(metadata, assembled)
            went_on += bool(earlier) and assembled._cut is earlier._cut
            full = RunMetadata.of(history.logs, history.entries)
            assert answers(metadata, assembled) == answers(full, Assembly(full)), seed
    assert went_on > 150
