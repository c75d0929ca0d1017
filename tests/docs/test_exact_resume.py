"""The page on making sure that a resume is exact."""

import os
import sys
from pathlib import Path

import pytest
import torch

import runstore
from tests.docs.pages import reading
from tests.support import HANG

with reading(
    "docs/how-to/exact-resume.md", "A loop that evaluates at the top and fetches ahead"
) as _page:
    LOOP = _page.take("python").code
OBVIOUS = LOOP.replace(", ahead=ahead", "").replace(" and (step > start or step == 0)", "")
WALK = """
import os, random, sys, runstore
if has_ranks := "RANK" in os.environ:
    import torch.distributed as dist
    dist.init_process_group("gloo")
state, every = {"place": 0.0}, int(sys.argv[-1])
run = runstore.init(id="r", capture=False)
run.register(state=state)
for step in range(run.restore() + 1, 50):
    has_ranks and dist.barrier()
    state["place"] += random.random()
    run.log(state, step=step)
    if step % every == 0:
        run.checkpoint(step)
"""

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


@pytest.mark.slow
def test_proving_it_before_the_real_job(monkeypatch):
    Path("train.py").write_text(WALK)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    meeting = {"RDZV_BACKEND": "c10d", "RDZV_ENDPOINT": "127.0.0.1:0", "LOCAL_ADDR": "127.0.0.1"}
    for option, value in meeting.items():
        monkeypatch.setenv(f"PET_{option}", value)
    with reading("docs/how-to/exact-resume.md", "Proving it before the real job") as page:
        for _ in ("alone", "under torchrun"):
            with page.process() as process:
                said, _ = process.communicate(timeout=HANG)
            assert process.returncode == 0
            assert said.startswith("Exact: after the resume from step 10")


def test_finding_where_two_runs_part(init, store):
    for run_id, last in ("base", 1.0), ("rerun", 1.5):
        with init(id=run_id) as run:
            run.register(model={"w": torch.tensor([0.0, last])})
            run.log({"loss": 2.0}, step=499)
            run.log({"loss": last}, step=500)
            run.checkpoint(500)
    with reading("docs/how-to/exact-resume.md", "Finding where two runs part") as page:
        *_, curves, states = page.take("python").code.splitlines()
    assert eval(curves).rows() == [("loss", 500, 1.0, 1.5)]
    assert eval(states)["path"].to_list() == ["model.w"]
