"""A store on real exFAT, which ignores case and has no hard links."""

import tempfile
from pathlib import Path

import pytest

import runstore
from runstore.storage import fs
from runstore.values import source
from tests.remote.conftest import bucket  # noqa: F401 - a fixture
from tests.system import mounts

CLASH = "'ResNet' cannot be used.*does not tell it from 'resnet'"


@pytest.fixture
def disk(tmp_path):
    with mounts.exfat(tmp_path) as path:
        yield path


@pytest.fixture
def record(init):
    def record(root, run_id):
        with init(id=run_id, store=root) as run:
            run.register(state={"id": run_id})
            run.log({"id": run_id})
            run.checkpoint()
        return runstore.open(root)

    return record


@pytest.fixture
def store(disk, record):
    return record(disk / "store", "resnet")


@pytest.fixture
def both(root, record):
    """A store on a disk that tells the two ids apart."""
    record(root, "resnet")
    return record(root, "ResNet")


def files_of(store):
    return {path: path.read_bytes() for path in store.path.rglob("*") if path.is_file()}


def check_holds_only(store, run_id):
    store.gc()
    assert store.runs()["run_id"].to_list() == [run_id]
    assert store.run(run_id).checkpoint().load() == {"state": {"id": run_id}}
    assert store.verify() == []


@pytest.mark.parametrize("resume", ["allow", "never", "must", "overwrite", "attach"])
def test_an_id_that_differs_only_by_case_is_refused(store, init, resume):
    before = files_of(store)
    with pytest.raises(runstore.Error, match=CLASH):
        init(id="ResNet", store=store.path, resume=resume)
    assert files_of(store) == before
    check_holds_only(store, "resnet")


def test_a_live_run_is_not_disturbed_by_it(disk, init):
    with init(id="resnet", store=disk) as run:
        with pytest.raises(runstore.Error, match=CLASH):
            init(id="ResNet", store=disk, resume="overwrite")
        assert run.checkpoint()


def test_it_neither_deletes_nor_finds_the_other_run(store):
    with pytest.raises(runstore.Error, match=CLASH):
        store.delete("ResNet")
    with pytest.raises(KeyError, match="did you mean 'resnet'"):
        store.run("ResNet").edit(name="other")
    assert store.sql("from runs where run_id = 'ResNet'").is_empty()
    check_holds_only(store, "resnet")


def test_it_is_refused_beside_a_deleted_run_too(store, init):
    store.delete("resnet")
    for call in (lambda: store.undelete("ResNet"), lambda: init(id="ResNet", store=store.path)):
        with pytest.raises(runstore.Error, match=CLASH):
            call()
    store.undelete("resnet")
    check_holds_only(store, "resnet")


@pytest.mark.parametrize("way", ["push", "pull", "pull from a bucket"])
def test_of_two_such_ids_one_is_copied_and_one_refused(both, disk, bucket, monkeypatch, way):  # noqa: F811
    (disk / "store").mkdir()
    store, origin = runstore.open(disk / "store"), both.path
    if "bucket" in way:
        both.push(origin := bucket)
        monkeypatch.setattr(tempfile, "tempdir", str(disk))
    with pytest.raises(runstore.Error, match=r"'resnet' was not copied.*from 'ResNet'"):
        both.push(store.path) if way == "push" else store.pull(origin)
    check_holds_only(store, "ResNet")


def test_a_bucket_with_both_ids_is_not_read_as_one_run(both, disk, bucket, monkeypatch):  # noqa: F811
    both.push(bucket)
    monkeypatch.setenv("XDG_CACHE_HOME", str(disk))
    with pytest.raises(runstore.Error, match="does not tell it from"):
        runstore.open(bucket).runs()


def test_a_copy_or_a_resume_from_a_remote_under_the_other_spelling_is_refused(store, both, init):
    before = files_of(store)
    with pytest.raises(runstore.Error, match=CLASH):
        store.push(both.path, runs="ResNet")
    with pytest.raises(runstore.Error, match=CLASH):
        init(id="ResNet", store=store.path, remote=both.path)
    with pytest.raises(runstore.Error, match=CLASH):
        init(id="ResNet", store=both.path, remote=store.path)
    assert files_of(store) == before


def test_an_import_takes_the_next_free_id(disk, record, root):
    Path("log.csv").write_text("step,x\n0,1\n")
    (wanted,) = runstore.open(root).import_("log.csv").runs
    store = record(disk, wanted.swapcase())
    assert list(store.import_("log.csv").runs) == [f"{wanted}-2"]
    assert store.run(wanted.swapcase()).results() == {"id": wanted.swapcase()}


def test_an_export_does_not_let_one_file_replace_another(disk, root, init, tmp_path):
    with init() as run:
        for name in ("notes.txt", "Notes.txt"):
            Path(name).write_text(name)
            run.save(name)
    stored = runstore.open(root).run("r")
    with pytest.raises(runstore.Error, match=r"both 'notes\.txt' and 'Notes\.txt'"):
        stored.export(disk / "out")
    assert list(disk.iterdir()) == []
    stored.export(tmp_path / "out")
    assert len(list((tmp_path / "out/files").iterdir())) == 2


def test_nor_does_an_export_of_the_source(disk, blob_writer):
    holding = blob_writer()
    packs = source.store({name: source.File(b"") for name in ("a/x.py", "A/x.py")}, holding)
    with pytest.raises(runstore.Error, match="does not tell them apart"):
        source.write_out(packs, disk, holding.blobs)


@pytest.mark.parametrize("follow", [False, True])
def test_nor_does_an_export_to_tensorboard(both, disk, follow):
    with pytest.raises(runstore.Error, match="does not tell them apart"):
        both.export(disk / "out", to="tensorboard", runs=["resnet", "ResNet"], follow=follow)


def test_of_processes_that_publish_one_name_exactly_one_succeeds(disk, spawn):
    processes = [spawn() for _ in range(4)]
    for number, process in enumerate(processes):
        process("""
            from runstore.storage import fs
            def wins(path, content):
                try:
                    fs.publish(path, [content], exclusive=True)
                except FileExistsError:
                    return False
                return True
        """)
        process("content, folder = bytes([number]), disk", number=number, disk=disk)
    for process in processes:
        process.start("[n for n in range(50) if wins(folder / str(n), content)]")
    won = [(n, bytes([at])) for at, process in enumerate(processes) for n in process.result()]
    assert sorted(won) == sorted((int(path.name), path.read_bytes()) for path in disk.iterdir())
    assert not fs.try_link(disk / "0", disk / "link")
