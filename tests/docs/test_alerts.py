"""The page on alerts."""

import math
from pathlib import Path

import pytest

import runstore
from tests.docs.pages import REPO, reading
from tests.support import curve


@pytest.mark.slow
def test_from_a_nan_at_night_to_a_lower_learning_rate(store):
    import torch

    def new_model():
        torch.manual_seed(0)
        return torch.nn.Linear(2, 1)

    def loss_of(model, step):
        if step == 120 and not told:  # the night is over
            told.append(page.command())
            assert "has agreed" in page.command()
            assert "night" in page.command()
        x = torch.tensor([[1.0, 0], [0, 0.2], [-1, 0], [0, -0.2]])
        return (model(x) - x.sum(1, keepdim=True) - 0.001 * math.sin(step)).square().mean()

    told = []
    with reading("docs/how-to/alerts.md", "From a NaN at night to a lower learning rate") as page:
        with pytest.raises(SystemExit, match="3"):
            page.python(torch=torch, runstore=runstore, new_model=new_model, loss_of=loss_of)
        page.python()
    assert told[0].split(" UTC")[1] in (REPO / "docs/how-to/alerts.md").read_text()
    night, morning = store.run("night"), store.run("morning")
    assert (night.status, night.checkpoint().step, morning.status) == (
        "interrupted",
        120,
        "finished",
    )
    best, losses = night.checkpoint("best"), curve("loss", "morning")
    assert 0 < best.step < 75
    assert losses[: best.step // 5] == curve("loss", "night")[: best.step // 5]
    assert all(math.isfinite(loss) for _, loss in losses)
    assert losses[-1][1] < best.score / 10
    assert morning.checkpoint().load()["optimizer"]["param_groups"][0]["lr"] == pytest.approx(0.3)


def test_a_command_and_a_rule(run):
    run.log({"val/acc": 0.95, "loss": math.nan}, 1)
    with reading("docs/how-to/alerts.md", "Where alerts go", "Rules of your own") as page:
        page.command()
        assert "Run r: above 90%" in page.command()
    assert Path("trouble.txt").read_text() == "nan r\n"
