import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests import training
from tests.support import HANG

pytestmark = pytest.mark.slow

WALK = """
    import os, random, time, runstore
    state, own = {{"place": 0.0, "seconds": 0.0}}, random.Random(0)
    run = runstore.init(capture=False, {arguments})
    run.register(state=state)
    for step in range({start} + 1, {steps}):
        state["place"] += {move}
        state["seconds"] = time.time()
        run.log({{"place": state["place"], "step_time": time.time()}}, step=step)
        if step % 3 == 0:
            run.checkpoint(step, background=True)
"""


def check(*arguments):
    Path("scratch").mkdir()
    done = subprocess.run(
        [sys.executable, "-m", "runstore", "check-resume", *map(str, arguments)],
        env={**os.environ, "TMPDIR": os.path.abspath("scratch"), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=HANG,
    )
    assert not list(Path("scratch").glob("runstore-*"))
    return done.returncode, done.stdout or done.stderr


def walk(arguments="id='r'", start="run.restore()", move="random.random()", steps=10**9):
    Path("walk.py").write_text(textwrap.dedent(WALK.format(**locals())))
    return "walk.py"


def test_a_right_script_passes_with_no_seed_and_touches_no_store(root):
    code, said = check(walk("store='own', remote='far', keep=runstore.Keep(last=1)"))
    assert (code, said.splitlines()) == (
        0,
        [
            "Exact: after the resume from step 3, the curves and the state at steps 6 and 9 are "
            "those of the unbroken training.",
            "The script gives init() no id, so the real job must set RUNSTORE_RUN_ID.",
        ],
    )
    assert [*root.iterdir(), *Path().glob("own"), *Path().glob("far")] == []


@pytest.mark.parametrize(
    ("script", "code", "parts"),
    [
        (
            {"move": "own.random()"},
            1,
            ["part at step 4: 'place'", "step 6", "entry is state.place"],
        ),
        ({"move": "os.urandom(4)[0] + time.time() % 1"}, 2, ["not repeatable"]),
        ({"start": "0"}, 1, ["restored nothing"]),
        ({"arguments": "id='r', resume='overwrite'"}, 1, ["restored nothing"]),
        ({"arguments": "id=str(os.getpid())"}, 1, ["the same id each time"]),
        ({"arguments": "id='r', resume='never'"}, 1, ["started again, the script exited with"]),
        ({"move": "1 / 0"}, 2, ["exited with code 1, after 0 checkpoints"]),
        ({"steps": 5}, 2, ["ended, after 1 checkpoint"]),
        ({"steps": 8}, 0, ["the state at step 6 are"]),
    ],
)
def test_what_it_says_of_a_script(script, code, parts):
    outcome = check(walk(**script))
    assert outcome[0] == code, outcome
    assert all(part in outcome[1] for part in parts), outcome


def test_a_script_that_never_saves_runs_out_of_time():
    code, said = check("--timeout", 1, walk(move="time.sleep(999)"))
    assert (code, "did not get far enough in 1 seconds" in said) == (2, True)


def test_a_missing_script_is_refused():
    assert check("trian.py") == (
        2,
        "runstore: Invalid value: there is no script or program 'trian.py'\n",
    )


@pytest.mark.parametrize(
    ("mistake", "code", "part"),
    [
        ("none", 0, "Exact"),
        ("no ema", 1, "`ema` (Sequential) changes in training"),
        ("no batches", 1, "step 10, in model, optimizer, ema. The first entry is model.0.weight"),
    ],
)
def test_a_pytorch_script(mistake, code, part):
    outcome = check(training.__file__, mistake)
    assert (outcome[0], part in outcome[1]) == (code, True), outcome


@pytest.mark.parametrize(
    ("save", "code", "part"),
    [
        ("run.checkpoint(step, all_ranks=True)", 0, "Exact"),
        ("dist.get_rank() or run.checkpoint(step)", 1, "The first entry is model.0.weight"),
    ],
)
def test_under_torchrun(save, code, part):
    source = f"""
        import runstore, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        torch.manual_seed(dist.get_rank())
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
        model = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.Adam(model.parameters())
        run = runstore.init(id="r", capture=False)
        run.register(model=model, optimizer=optimizer)
        for step in range(run.restore() + 1, 10**9):
            optimizer.zero_grad()
            (loss := model(torch.randn(8, 4)).square().mean()).backward()
            optimizer.step()
            run.log({{"loss": loss}}, step=step)
            if step % 3 == 0:
                {save}
    """
    Path("ddp.py").write_text(textwrap.dedent(source))
    torchrun = Path(sys.executable).with_name("torchrun")
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    outcome = check(torchrun, *meeting, "--nproc-per-node=2", "ddp.py")
    assert (outcome[0], part in outcome[1]) == (code, True), outcome
