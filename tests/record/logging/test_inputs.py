import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from blake3 import blake3

import runstore
from runstore.compat import wandb
from runstore.storage import stamps
from tests.support import flip, ours


@pytest.fixture
def data():
    Path("data/images").mkdir(parents=True)
    Path("data/images/caf\u00e9.png").write_bytes(b"pixels")
    Path("data/labels.csv").write_bytes(b"1,2")
    return Path("data")


@pytest.fixture
def reads(monkeypatch):
    """The names of the data files that get opened. Every stamp is old enough to trust."""
    opened, real = [], Path.open

    def spy(path, mode="r", *rest, **more):
        if mode == "rb" and path.suffix in (".png", ".csv"):
            opened.append(path.name)
        return real(path, mode, *rest, **more)

    monkeypatch.setattr(Path, "open", spy)
    monkeypatch.setattr(stamps, "GRANULARITY", -60)
    return opened


def inputs(store, columns="name, kind"):
    return store.sql(f"select {columns} from inputs order by all").rows()


def written(store):
    return store.sql("select count(*) from events where type = 'used'").item()


def test_fingerprints_are_as_the_format_defines_them(run, data, maybe_compact):
    pixels, labels = blake3(b"pixels").hexdigest(), blake3(b"1,2").hexdigest()
    folder = blake3(f"images/caf\u00e9.png\0{pixels}\nlabels.csv\0{labels}\n".encode()).hexdigest()
    assert (run.use(data), run.use("data/labels.csv", name="labels")) == (folder, labels)
    assert inputs(maybe_compact(), "*") == [
        ("r", "data", "folder", folder, None, None),
        ("r", "labels", "file", labels, None, None),
    ]


def test_a_copy_has_the_same_fingerprint_whatever_tools_have_left_in_it(init, data):
    copy = Path(shutil.copytree(data, "elsewhere/copy"))
    (copy / "images/caf\u00e9.png").rename(copy / "images/cafe\u0301.png")
    (copy / ".DS_Store").write_text("litter")
    (copy / "images").rename("linked")
    (copy / "images").symlink_to(Path("linked").absolute())
    (copy / "images/loop").symlink_to(copy.absolute())
    (copy / "broken").symlink_to("nowhere")
    os.mkfifo(copy / "pipe")
    run = init(store=copy / "store")
    assert run.use(copy) == run.use(data)
    (copy / "labels.csv").rename(copy / "other.csv")
    assert run.use(copy) != run.use(data)


def test_unchanged_data_is_read_once_for_all_runs(init, data, reads, root):
    first = init(id="a").use(data)
    assert (init(id="b").use(data), len(reads)) == (first, 2)
    (data / "labels.csv").write_bytes(b"1,2,3")
    assert (changed := init(id="c").use(data)) != first
    assert reads[2:] == ["labels.csv"]
    flip(next(root.glob("index/*.hashes")), -1)
    assert init(id="d").use(data) == changed
    shutil.rmtree(root / "index")
    assert (init(id="e").use(data), len(reads)) == (changed, 7)


def test_a_stamp_that_is_too_fresh_is_not_trusted(run, data, reads, monkeypatch):
    monkeypatch.setattr(stamps, "GRANULARITY", 3600)
    assert run.use(data) == run.use(data)
    assert len(reads) == 4


def test_resumes_add_nothing_until_the_data_changes_and_then_warn(init, data, store, recwarn):
    for content in (b"1,2", b"1,2", b"3,4", b"3,4", b"1,2"):
        (data / "labels.csv").write_bytes(content)
        with init() as run:
            run.use(data)
            run.use(data)
    assert [message.partition(":")[2].partition(":")[0] for message in ours(recwarn)] == [
        " the input 'data' of run 'r' has changed since attempt 1",
        " the input 'data' of run 'r' has changed since attempt 3",
    ]
    assert (written(store), len(inputs(store))) == (3, 2)


def test_namesakes_and_an_evaluators_data_raise_no_false_alarm(init, data, store):
    Path("other/data").mkdir(parents=True)
    Path("other/data/labels.csv").write_text("5")
    for _ in range(2):
        with init() as run:
            run.use(data)
            run.use("other/data")
        with init(resume="attach") as evaluator:
            evaluator.use("data/images", name="data")
    assert inputs(store, "name") == [("data",), ("data",), ("data (2)",)]
    assert written(store) == 3


def test_another_order_is_no_change_and_another_file_is_told(init, capsys):
    for path in map(Path, ["a/train", "b/train", "v2.csv"]):
        path.parent.mkdir(exist_ok=True)
        path.write_text(str(path))
    for paths in ["a/train", "b/train"], ["b/train", "a/train"]:
        with init(quiet=False) as run:
            for path in paths:
                run.use(path)
    assert "input" not in capsys.readouterr().err
    with init(quiet=False) as run:
        run.use("v2.csv")
    assert "the input 'v2.csv' is new: attempt 2 used 'train'" in capsys.readouterr().err


def test_only_rank_0_reads_shared_data_and_a_ranks_own_is_not_lost(init, data, reads, store):
    Path("shard").write_text("of rank 2")
    ranks = [init(rank=rank, world_size=3) for rank in range(3)]
    assert [run.use(data) is None for run in reversed(ranks)] == [True, True, False]
    ranks[2].use("shard")
    for run in ranks:
        run.finish()
    assert (len(reads), written(store)) == (2, 2)
    Path("shard").write_text("changed")
    with pytest.warns(runstore.RunstoreWarning, match="input 'shard'"):
        init(rank=2, world_size=3).use("shard")


def test_a_checkpoint_is_the_same_input_whether_used_or_forked(init, store):
    with init(id="base") as run:
        run.register(model={"w": np.ones(2)})
        run.checkpoint(5)
    fingerprint = init(id="user").use(checkpoint := store.run("base").checkpoint())
    init(id="fork", fork=checkpoint).finish()
    assert inputs(store, "*") == [
        ("fork", "base", "fork", fingerprint, "base", 5),
        ("user", "base", "checkpoint", fingerprint, "base", 5),
    ]


def test_a_resume_warns_if_an_alias_has_moved_though_its_run_is_gone(init, store):
    with init(id="base") as run:
        for step in (1, 2):
            run.register(model={"w": np.full(2, step)})
            run.checkpoint(step)
    for name, step in (("teacher", 1), ("next", 2)):
        store.run("base").checkpoint(step).alias(name)
    with init() as run:
        run.use(store.run("base").checkpoint(1))
    store.delete("base")
    with init() as run:
        run.use(store.checkpoint("teacher"))
    store.checkpoint("next").alias("teacher")
    with pytest.warns(runstore.RunstoreWarning, match="at step 1, and is .* at step 2"):
        init().use(store.checkpoint("teacher"))
    assert inputs(store, "source_run_id, source_step") == [("base", 1), ("base", 2)]


def test_the_drop_ins_artifacts_are_inputs(data, store):
    with wandb.init(id="maker") as run:
        run.log_artifact(data, "digits")
    with wandb.init(id="user") as run:
        run.use_artifact("digits:latest")
    assert inputs(store, "run_id, name, kind, source_run_id") == [
        ("user", "digits", "artifact", "maker")
    ]
    (data / "labels.csv").write_text("new")
    with wandb.init(id="second") as run:
        run.log_artifact(data, "digits")
    warns = pytest.warns(runstore.RunstoreWarning, match="input 'digits'.*of run 'second'")
    with wandb.init(id="user", resume="must") as run, warns:
        run.use_artifact("digits:latest")


@pytest.mark.parametrize(
    ("what", "message"),
    [("absent", "no such"), ("empty", "no files"), ("", "empty path"), (3, "not int")],
)
def test_what_cannot_be_fingerprinted_is_refused(run, store, what, message):
    Path("empty").mkdir()
    with pytest.raises(runstore.Error, match=message):
        run.use(what)
    assert not written(store)


def test_a_disabled_run_reads_nothing(init, data, reads):
    assert (init(disabled=True).use(data), reads) == (None, [])
