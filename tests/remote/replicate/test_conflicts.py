"""The way out of a conflict between two stores."""

import pytest

from runstore.errors import ExistsError
from tests.remote.support import has_weights, history, new_store, trained


def test_a_conflict_is_settled_by_removing_one_history_and_naming_the_run(
    store, root, dest, tmp_path
):
    trained(root, 2)
    store.push(dest)
    (laptop := new_store(tmp_path / "laptop")).pull(dest)
    trained(laptop.path, 3, notes="here")
    trained(root, 4)
    store.push(dest)
    with pytest.raises(ExistsError, match="different history"):
        laptop.pull(dest)
    laptop.delete("r")
    laptop.gc()
    with pytest.raises(ExistsError, match="to bring it back, name it"):
        laptop.pull(dest)
    assert laptop.pull(dest, runs="r").runs == ("r",)
    laptop.push(dest)
    store.pull(dest)
    assert history(laptop.path) == history(dest) == history(root)
    assert has_weights(laptop.path, 4)
    assert (laptop.run("r").notes, laptop.verify()) == (None, [])
