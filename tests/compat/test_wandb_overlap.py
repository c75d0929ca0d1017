"""A resumed run whose step metric goes back."""

import pytest

from runstore.compat import wandb
from tests.support import curve


def attempt(*calls, exit_code=1):
    wandb.init(id="r", resume="allow")
    wandb.define_metric("*", step_metric="global_step")
    wandb.define_metric("val/*", step_metric="epoch")
    for values in calls:
        wandb.log(values)
    wandb.finish(exit_code)


def at(key, *steps):
    return [{key: step, "global_step": step} for step in steps]


def along(key, axis="global_step"):
    positions = dict(curve(axis))
    return [positions[step] for step, _ in curve(key)]


@pytest.mark.parametrize("exit_code", [0, 1])
def test_what_is_logged_again_is_superseded(store, capsys, exit_code):
    attempt(*at("loss", 1, 2, 3, 4, 5, 6), exit_code=exit_code)
    attempt(*at("loss", 5, 6, 7, 8))
    assert along("loss") == along("global_step") == [1, 2, 3, 4, 5, 6, 7, 8]
    superseded = store.sql("select value from all_metrics where key = 'loss' and not live")
    assert sorted(superseded["value"]) == [5, 6]
    assert capsys.readouterr().err.count("global_step is back at 5") == 1
    attempt(*at("loss", 3, 4))
    assert along("loss") == along("global_step") == [1, 2, 3, 4]


def test_each_key_goes_back_by_itself_and_along_its_own_step_metric(store):
    def steps(*numbers):
        for step in numbers:
            yield {"loss": step, "note": str(step), "global_step": step}
            if step % 2 == 0:
                yield from ({"acc": step}, {"val": {"f1": step}, "epoch": step // 2})

    attempt(*steps(1, 2, 3, 4, 5, 6, 7))
    attempt(*at("acc", 4), *steps(5, 6, 7, 8))
    assert along("loss") == [1, 2, 3, 4, 5, 6, 7, 8]
    assert (along("acc"), along("val/f1", "epoch")) == ([2, 4, 6, 8], [1, 2, 3, 4])
    assert sorted(store.sql("from texts")["text"]) == list("12345678")
    assert [value for value in along("global_step") if value % 2] == [1, 3, 5, 7]
    assert store.run("r").results()["global_step"] == 8


def test_after_a_crash_the_values_need_not_be_the_same_ones():
    attempt(*at("return", 10, 25, 31, 47))
    attempt(*at("return", 28, 50))
    assert along("return") == [10, 25, 28, 50]


def test_going_on_or_evaluating_an_early_checkpoint_supersedes_nothing(store):
    attempt(*at("loss", 1, 2, 3), *at("acc", 3))
    attempt(*at("loss", 4, 5), exit_code=0)
    attempt(*at("acc", 2), *at("test", 1))
    assert (along("loss"), along("acc")) == ([1, 2, 3, 4, 5], [3, 2])
    assert store.sql("from all_metrics where not live").is_empty()
