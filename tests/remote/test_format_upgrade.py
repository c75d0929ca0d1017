"""A store gets format 2 before anything that needs it, by whatever way that comes.

The first release refuses every `runstore.json` whose format is not 1. Here complex numbers stand
for the state that it cannot read.
"""

import dataclasses
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from typing import get_args
from unittest import mock

import pytest

import runstore
from runstore.remote.backends.backend import Folder
from runstore.storage import fs
from runstore.storage import root as roots
from runstore.values.state import atoms, nodes
from tests.remote.support import backend_of, dying, files, new_store, opened
from tests.support import wait_until

NOTICE = "earlier versions of runstore can no longer open it"
OLD, NEW = 1.0, 1j

CLASSES_OF_FORMAT_1 = "Atom Array Sparse TensorShard Key Items Named Member Owned Pairs"
ATOMS_OF_FORMAT_1 = """int str bytes bytearray complex range fraction decimal date datetime
timedelta path torch.dtype torch.device torch.Size"""


def complex_numbers_as_new():
    return mock.patch.object(nodes, "FORMAT_2", {*nodes.FORMAT_2, "complex"})


def format_at(where):
    return json.loads(backend_of(where).get("runstore.json").data)["format"]


def save(where, value, step=1, **arguments):
    with complex_numbers_as_new(), opened(where, **arguments) as run:
        run.register(state={"deep": [{"value": value}]}, other={})
        run.checkpoint(step)


def test_every_node_and_atom_that_format_1_lacks_is_marked():
    classes = [kind for kind in get_args(nodes.Node) if kind.__module__ == nodes.__name__]
    unmarked = {kind.__name__ for kind in classes if kind not in nodes.FORMAT_2}
    assert unmarked == set(CLASSES_OF_FORMAT_1.split())
    assert atoms.DECODERS.keys() - nodes.FORMAT_2 <= set(ATOMS_OF_FORMAT_1.split())


def test_alerts_and_inputs_leave_the_format_alone(init, store, root):
    with init() as run:
        run.alert("Look")
        run.use(__file__)
        run.checkpoint(1)
        run.use(store.run("r").checkpoint())
    assert format_at(root) == 1


def test_only_a_save_that_needs_it_upgrades_and_that_is_said_once(root, store, capsys):
    save(root, OLD, 1)
    assert (root / "runstore.json").read_bytes() == b'{"format":1}\n'
    for step, value in enumerate((NEW, NEW, OLD), 2):
        save(root, value, step)
        assert (root / "runstore.json").read_bytes() == b'{"format":2}\n'
    assert capsys.readouterr().err.count(NOTICE) == 1
    store.gc()
    assert store.run("r").checkpoint(2).load()["state"]["deep"] == [{"value": NEW}]
    assert store.verify() == []


def test_a_composite_needs_format_2_and_a_dict_of_its_parts_does_not(root):
    save(root, {"step": 1, "complex": None})
    assert format_at(root) == 1
    save(root, dataclasses.make_dataclass("Best", ["step"])(1), id="other")
    assert format_at(root) == 2


def test_of_many_upgrades_at_once_one_says_so_and_each_returns_with_it_done(root):
    said = []

    def upgrade(_):
        roots.create(root)
        roots.upgrade(root, 2, said.append)
        return format_at(root)

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(upgrade, range(8))) == {2}
    assert len(said) == 1


def test_filling_in_an_empty_marker_does_not_undo_an_upgrade_beside_it(root, monkeypatch):
    (root / "runstore.json").touch()

    def rename(source, path, real=fs.rename):
        monkeypatch.setattr(fs, "rename", real)
        roots.upgrade(root, 2)
        real(source, path)

    monkeypatch.setattr(fs, "rename", rename)
    roots.create(root)
    assert format_at(root) == 2


@pytest.mark.parametrize("after", range(4))
def test_an_upgrade_that_was_killed_is_completed_by_the_next(root, after):
    roots.create(root)
    with dying(after):
        roots.upgrade(root, 2)
    roots.upgrade(root, 2)
    assert format_at(root) == 2


@pytest.mark.parametrize(("value", "version"), [(OLD, 1), (NEW, 2)])
@pytest.mark.parametrize("harm", ["damaged", "empty", "missing", "empty, init", "missing, init"])
def test_a_lost_marker_comes_back_with_the_format_it_had(root, store, value, version, harm):
    save(root, value)
    (marker := root / "runstore.json").write_text("?" if harm == "damaged" else "")
    if "missing" in harm:
        marker.unlink()
    if "init" in harm:
        opened(root).finish()
    else:
        assert [problem.repaired for problem in store.verify(repair=True)] == [True]
    assert format_at(root) == version


def test_state_that_is_carried_over_counts(root):
    save(root, NEW)
    (root / "runstore.json").write_bytes(roots.marker(1))
    with complex_numbers_as_new(), opened(root) as run:
        run.register(other={})
        run.load_state(1)
        with pytest.warns(runstore.RunstoreWarning, match="carries it over"):
            run.checkpoint(1, name="kept")
    assert format_at(root) == 2


@pytest.mark.parametrize(("value", "version"), [(OLD, 1), (NEW, 2)])
def test_a_fork_from_another_store_follows_its_format(root, tmp_path, value, version):
    save(other := tmp_path / "other", value)
    opened(root, "child", fork=runstore.open(other).run("r").checkpoint()).finish()
    assert format_at(root) == version


def test_push_and_pull_follow_the_source_before_any_data(
    root, store, dest, tmp_path, monkeypatch, capsys
):
    save(root, OLD)
    store.push(dest)
    (back := new_store(tmp_path / "back")).pull(dest)
    assert format_at(dest) == format_at(back.path) == 1
    save(root, NEW, 2)
    before, at_upgrade = files(dest, ""), []

    def put(self, key, data, real=Folder.put):
        if key == "runstore.json":
            at_upgrade.extend(files(dest, ""))
        real(self, key, data)

    def rewrite_marker(*arguments, real=roots.rewrite_marker):
        at_upgrade.extend(files(dest, ""))
        real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Folder, "put", put)
        patch.setattr(roots, "rewrite_marker", rewrite_marker)
        store.push(dest)
    assert set(at_upgrade) - set(before) == {"blobs/format-2"}
    back.pull(dest)
    assert format_at(dest) == format_at(back.path) == 2
    assert capsys.readouterr().err.count(NOTICE) == 3  # once for each store


def test_a_push_from_format_1_leaves_format_2_alone(root, store, dest, tmp_path):
    save(root, NEW)
    store.push(dest)
    save(other := tmp_path / "other", OLD, id="other")
    runstore.open(other).push(dest)
    assert (format_at(dest), format_at(other)) == (2, 1)


def test_a_buckets_cache_follows_it_and_so_does_a_fork_from_there(root, store, bucket, tmp_path):
    save(root, OLD)
    store.push(bucket)
    remote = runstore.open(bucket)
    (cache,) = (tmp_path / "cache" / "runstore").iterdir()
    assert format_at(cache) == 1
    save(root, NEW, 2)
    store.push(bucket)
    opened(tmp_path / "child", fork=remote.run("r").checkpoint(2)).finish()
    assert format_at(cache) == format_at(tmp_path / "child") == 2
    shutil.rmtree(cache)
    runstore.open(bucket)
    assert format_at(cache) == 2


@pytest.mark.slow
def test_a_remote_follows_in_mid_run_and_an_empty_disk_follows_the_remote(root, tmp_path, capsys):
    remote, state = tmp_path / "remote", {"value": OLD}
    with complex_numbers_as_new(), runstore.init(id="r", capture=False, remote=remote) as run:
        run.register(state=state)
        run.checkpoint(1)
        wait_until(lambda: files(remote, "blobs") and files(remote))
        assert format_at(remote) == 1
        state["value"] = NEW
        run.checkpoint(2)
    assert format_at(remote) == 2
    assert f"{remote} now has format 2" in capsys.readouterr().err
    opened(tmp_path / "empty", remote=remote).finish()
    assert format_at(tmp_path / "empty") == 2
