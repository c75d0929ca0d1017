"""A rank reads its own records, and of the other ranks' logs little but the control events."""

import io
import random

import pytest

import runstore
from runstore.history.format import parquet, skimming
from runstore.history.state.reader import RunReader
from runstore.storage import regular
from runstore.storage.log import back_pointers, frames, wal
from tests.support import flip

RANKS = 3


@pytest.fixture
def rank(init):
    def opened(number, **arguments):
        run = init(rank=number, world_size=RANKS, **arguments)
        run.register(state={"rank": number})
        return run

    return opened


@pytest.fixture
def bytes_read(monkeypatch):
    """The size of each read of a segment, by the segment's rank."""
    sizes, real = {rank: [] for rank in range(RANKS)}, regular._open

    class Counting(io.FileIO):
        def read(self, size):
            self.sizes.append(len(data := super().read(size)))
            return data

        def readall(self):
            self.sizes.append(len(data := super().readall()))
            return data

    def counting(path):
        if not str(path).endswith(".wal"):
            return real(path)
        file = Counting(path)
        file.sizes = sizes[int(path.name.split("-")[1][1:])]
        return file

    monkeypatch.setattr(regular, "_open", counting)
    return sizes


def kill(run):
    run._recorder._writer.close("it was killed")


def train(run, steps, save_at=(), **extra):
    for step in steps:
        run.log({"loss": step, "padding" * 100: 0} | extra, step)
        if step in save_at:
            run.checkpoint(step, all_ranks=True)


def controls(run):
    return [entry for entry, _ in run.metadata.entries], run.cursors, run.reaches


def skipped(root):
    return RunReader(root, "r", control_only=True).read()


def test_a_resume_reads_no_more_of_other_ranks_when_they_have_logged_more(rank, bytes_read):
    def cost(steps):
        arguments = {"id": f"r{steps}", "minimize": "loss"}
        for run in [rank(number, **arguments) for number in range(RANKS)]:
            train(run, range(steps), save_at=[steps // 2])
            kill(run)
        for sizes in bytes_read.values():
            sizes.clear()
        run = rank(1, **arguments)
        assert run.restore() == steps // 2 == run.last("loss")
        train(run, [steps], save_at=[steps])
        return [sum(bytes_read[other]) for other in (0, 2)]

    for few, many in zip(cost(50), cost(500), strict=True):
        assert many < few + back_pointers.SPACING < 30_000


def test_keep_reads_no_records_of_other_ranks(rank, bytes_read, root):
    keep = runstore.Keep(last=1, best=1)
    runs = [rank(number, minimize="loss", keep=keep) for number in range(RANKS)]
    for first in (0, 300, 600):
        for run in reversed(runs):
            bytes_read[1].clear()
            train(run, range(first, first + 300), save_at=[first + 299])
        assert 0 < sum(bytes_read[1]) < 60_000  # of 220,000 that are new
    assert [saved.leader.event.step for saved in skipped(root).assembly.loadable] == [299, 899]


@pytest.mark.parametrize("scorer", range(RANKS))
def test_every_rank_finds_the_best_whichever_rank_logs_the_objective(rank, scorer, maybe_compact):
    runs = [rank(number, maximize="acc") for number in range(RANKS)]
    for step, acc in enumerate([0.1, 0.9, 0.5]):
        for number, run in enumerate(runs):
            if number >= scorer:  # the lowest that has it counts
                run.log({"acc": acc if number == scorer else -acc}, step)
            train(run, [step] * 10)
            run.checkpoint(step, all_ranks=True)
        if step == 0:
            maybe_compact()
    assert [run.load_state("best") for run in runs] == [1] * RANKS


@pytest.mark.parametrize("sizes", [(3, 2), (2, 3)])
@pytest.mark.parametrize("best", [2, 5])
def test_scores_follow_the_last_rank_through_a_change_of_world_size(
    init, store, maybe_compact, sizes, best
):
    options = {"minimize": "loss", "keep": runstore.Keep(last=1, best=1)}
    for size, end in zip(sizes, (3, 7), strict=True):
        runs = [init(rank=number, world_size=size, **options) for number in range(size)]
        for run in runs:
            run.register(state={})
        (start,) = {run.restore() for run in runs}
        for step in range(start + 1, end + 1):
            runs[-1].log({"loss": abs(step - best)}, step)
            for run in reversed(runs):
                run.checkpoint(step, all_ranks=True)
            maybe_compact()
        for run in runs:
            run.finish()
    kept = store.sql("select step, score, is_best from checkpoints order by step").rows()
    assert kept == [(best, 0, True), (7, 7 - best, False)]


def test_a_rank_without_the_objective_saves_if_best_by_the_rank_that_has_it(rank):
    leader, other = rank(0, maximize="acc"), rank(1, maximize="acc")
    saved = []
    for step, acc in enumerate([0.5, 0.1, 0.9]):
        leader.log({"acc": acc}, step)
        saved.append([run.checkpoint(step, if_best=True) for run in (leader, other)])
    assert saved == [[True, True], [False, False], [True, True]]


def test_values_of_the_objective_that_are_superseded_leave_the_scores_to_the_next_rank(rank):
    runs = [rank(number, maximize="acc") for number in range(RANKS)]
    for step, acc in enumerate([0.1, 0.9, 0.5], 1):
        for run, sign in zip(runs, (-1, 1, -1), strict=True):
            run.log({"acc": sign * acc}, step)
            run.checkpoint(step)
    assert runs[2].load_state("best") == 1
    runs[0].rewind(0, keys=["acc"])
    assert [run.load_state("best") for run in runs] == [2] * RANKS


def test_a_resume_holds_one_row_group_of_the_others_archive_at_a_time(rank, monkeypatch, checking):
    monkeypatch.setattr(parquet, "MIN_ROW_GROUP", 25)
    for run in [rank(number, minimize="loss") for number in range(RANKS)]:
        train(run, range(60), save_at=[20, 40])
        run.finish()
    sizes, real = [], parquet.read_rows
    monkeypatch.setattr(parquet, "read_rows", lambda *a: sizes.append(len(r := real(*a))) or r)
    run = rank(1, minimize="loss")
    assert run.restore() == 40 == run.last("loss") == run.step
    assert run.history("loss") == [(step, step) for step in range(41)]
    assert max(sizes) == 25
    with pytest.warns(runstore.RunstoreWarning, match="not exact"):
        train(run, range(41, 60), loss=-1)
    assert run.load_state("best") == 20


def write_anything(run, seed, count):
    draw = random.Random(seed)
    for step in range(count):
        match draw.randrange(12):
            case 0:
                run.config[f"entry{step}"] = "x" * draw.randrange(3000)
            case 1:
                run.log({"text": "x" * draw.randrange(9000)}, step)
            case _:
                run.log({"k" * draw.randrange(1, 400): step}, step)
        yield step


def test_skipping_gives_what_reading_all_gives_while_segments_come_and_go(rank, root, store):
    run, follower = rank(1), RunReader(root, "r", control_only=True)
    writer = run._recorder._writer
    for step in write_anything(run, 0, 400):
        if step % 97 == 96:  # the next segment repeats what was not synced
            writer._replace(writer.segment)
        if step == 250:
            store.compact()
        if step % 13 == 0:
            full = RunReader(root, "r").read()
            assert controls(skipped(root)) == controls(follower.read()) == controls(full)
            assert not full.damage


def test_the_chain_holds_if_a_signal_handler_writes_while_a_pointer_is_made(rank, root, bytes_read):
    writer = (run := rank(1))._recorder._writer
    real, names = writer._time_of, ["a", "b", "c"]

    def interrupted(body):
        if names:
            run.edit(name=names.pop())
        return real(body)

    writer._time_of = interrupted
    train(run, range(100))
    bytes_read[1].clear()
    some = skipped(root)
    assert sum(bytes_read[1]) < 30_000
    assert controls(some) == controls(RunReader(root, "r").read())
    assert some.metadata.name == "c"


def test_skipping_gives_what_reading_all_gives_after_a_cut_or_a_flipped_bit(rank, root):
    list(write_anything(run := rank(1), 1, 60))
    kill(run)
    (segment,) = root.glob("runs/r/*.wal")
    data, salt = segment.read_bytes(), run._recorder._writer._salt
    found = list(frames.scan(salt, data))
    for start, end, _, _ in found[-25:]:
        for cut in (start + 9, end):
            segment.write_bytes(data[:cut])
            some, full = skipped(root), RunReader(root, "r").read()
            assert (controls(some)[0], some.reaches) == (controls(full)[0], full.reaches)
    segment.write_bytes(data)
    for _, end, seq, body in found[:-1]:
        flip(segment, end - 1)
        full = RunReader(root, "r").read()
        assert controls(skipped(root))[0] == controls(full)[0]
        has_copy = sum(each[2:] == (seq, body) for each in found) == 2
        is_harmless = has_copy or back_pointers.is_pointer(body)
        cost = "no event is lost" if is_harmless else f"event {seq} is lost"
        assert [damage.what.partition("; ")[2] for damage in full.damage] == [cost]
        flip(segment, end - 1)


def test_a_log_without_back_pointers_is_read_a_chunk_at_a_time(rank, root, bytes_read, monkeypatch):
    monkeypatch.setattr(skimming, "CHUNK_BYTES", 6000)
    monkeypatch.setattr(wal.LogWriter, "_with_pointers", lambda _, data, *rest: (data, None))
    run = rank(1)
    for step in write_anything(run, 2, 300):
        if step == 150:
            run._recorder._writer._replace(run._recorder._writer.segment)
    full = RunReader(root, "r").read()
    bytes_read[1].clear()
    assert controls(streamed := skipped(root)) == controls(full)
    assert not streamed.damage
    assert max(bytes_read[1]) <= 12_000 < sum(bytes_read[1]) / 10
