import json
from pathlib import Path

import pytest

from tests.support import curve
from tests.system.trainings.forking import KILLED, Scripts, points

CURVES = ["train/loss", "train/grad_norm", "train/learning_rate", "train/epoch", "eval/loss"]


@pytest.fixture(scope="module")
def script():
    yield (started := Scripts("with_hugging_face"))
    started.close()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_killed_trainer_ends_with_the_curves_of_an_unbroken_one(script, store, ranks):
    script("train", id="whole", ranks=ranks)
    for step in (3, 7, 10) if ranks == 1 else (7,):
        script("train", at=step, ending=KILLED, ranks=ranks)
    script("train", ranks=ranks)
    for key in CURVES:
        assert curve(key) == curve(key, "whole") != []
    assert [point[:2] for point in points(store, "r")] == [p[:2] for p in points(store, "whole")]
    assert store.sql("select distinct text from texts")["text"].to_list() == ["from rank 0"]
    assert store.runs().select("run_id", "status").rows() == [
        ("whole", "finished"),
        ("r", "finished"),
    ]


@pytest.mark.parametrize(("killed", "saved"), [(7, 4), (3, 0)])
def test_what_came_after_the_trainers_checkpoint_is_superseded_at_once(script, killed, saved):
    script("train", at=killed, ending=KILLED)
    script("train", at=saved, ending=KILLED)
    assert [step for step, _ in curve("train/loss")] == list(range(1, saved + 1))
    assert [step for step, _ in curve("eval/loss")] == list(range(2, saved + 1, 2))


def test_the_run_has_what_the_trainer_knows_but_its_token(script, store):
    script("train", test=True)
    history = json.loads(Path("r/checkpoint-12/trainer_state.json").read_text())["log_history"]
    for ours, theirs in (("train/loss", "loss"), ("eval/loss", "eval_loss")):
        assert curve(ours) == [(row["step"], row[theirs]) for row in history if theirs in row]
    assert curve("test/loss") == curve("eval/loss")[-1:]
    assert store.runs().select("name", "max_steps", "model.n_embd").rows() == [("tiny", 12, 8)]
    assert "hf_not_to_be_stored" not in "".join(store.sql("from events")["payload"])


@pytest.mark.parametrize(
    "setting",
    [{}, {"first": 0}, {"evaluate": "after"}, {"first": 0, "evaluate": "after"}, {"ranks": 2}],
    ids=str,
)
def test_a_killed_accelerate_loop_ends_with_the_curves_of_an_unbroken_one(script, store, setting):
    script("loop", id="whole", **setting)
    for step in (3, 7, 8) if "ranks" not in setting else (7,):
        script("loop", at=step, ending=KILLED, **setting)
    script("loop", **setting)
    assert points(store, "r") == points(store, "whole")
    assert (len(curve("loss")), len(curve("val"))) == (12, 6)
    assert store.run("r").config == {"lr": 0.01}
    assert store.sql("select kind, rank from media where run_id = 'r'").rows() == [("image", 0)]
