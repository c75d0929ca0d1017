"""The manual's loop that evaluates at the top and fetches ahead, and the obvious port of it."""

import re
from pathlib import Path

import pytest
import torch

import runstore

PAGE = Path(__file__).parents[2] / "docs/how-to/exact-resume.md"
LOOP = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S)[-1]
OBVIOUS = LOOP.replace(", ahead=ahead", "").replace(" and (step > start or step == 0)", "")

pytestmark = pytest.mark.usefixtures("checking")


def train(loop, run_id, steps):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))
    with runstore.init(id=run_id, capture=False) as run:
        scope = {
            "get_batch": lambda split: (torch.randn(8, 4), torch.randn(8, 1)),
            "estimate_loss": lambda: model(torch.randn(8, 4)).mean(),
            "loss_of": torch.nn.functional.mse_loss,
            "optimizer": torch.optim.AdamW(model.parameters()),
        }
        exec(loop, scope | {"run": run, "model": model, "steps": steps, "eval_every": 5})
    return model[1].weight


def test_the_loop_resumes_exactly(store):
    unbroken = train(LOOP, "unbroken", 20)
    train(LOOP, "r", 12)
    assert train(LOOP, "r", 20).equal(unbroken)
    curves = [store.metrics(runs=each).select("key", "step", "value") for each in ("r", "unbroken")]
    assert curves[0].equals(curves[1])
    assert store.sql("select verdict from resumes").item() == "identical"


def test_the_obvious_port_is_told():
    train(OBVIOUS, "r", 12)
    with pytest.warns(runstore.RunstoreWarning, match="not exact: 'val/loss' at step 10"):
        train(OBVIOUS, "r", 20)
