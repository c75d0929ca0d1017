import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import runstore
from tests.support import python

KEYS = [f"{letter}0123456789abcdef" for letter in "wxyz"]


def execute(script, *arguments, options=(), **variables):
    Path("project").mkdir(exist_ok=True)
    Path("project/train.py").write_text(textwrap.dedent(script))
    command = [sys.executable, "-m", "runstore", "exec", *options, "project/train.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


def test_install_gives_each_way_of_importing_the_drop_ins_and_loads_nothing_heavy():
    result = python("""
        import importlib.metadata, importlib.util, os, sys, types
        import pathspec, psutil, runstore.compat
        sys.path[:] = [folder for folder in sys.path if "site-packages" not in folder]
        sys.modules["wandb"] = types.ModuleType("wandb")
        runstore.compat.install()
        runstore.compat.install()
        for name in ("wandb", "comet_ml", "tensorboardX"):
            assert importlib.util.find_spec(name) and importlib.metadata.version(name)
        import wandb, wandb.plot, wandb.util, comet_ml.integration.pytorch, tensorboardX
        from comet_ml import Experiment
        from tensorboardX.summary import hparams
        from wandb import Image, Molecule
        from wandb.errors import CommError
        from wandb.sdk.wandb_run import Run
        assert importlib.util.find_spec("wandb.util") and issubclass(CommError, Exception)
        assert wandb is runstore.compat.wandb and Experiment is runstore.compat.comet.Experiment
        run = wandb.init(id=wandb.util.generate_id())
        assert isinstance(run, Run) and wandb.run is run
        wandb.log({"a": 1})
        Experiment().log_metric("a", 1)
        tensorboardX.SummaryWriter("logs").add_scalar("a", 1)
        print([name for name in ("torch", "duckdb", "polars", "numpy") if name in sys.modules])
        sys.stdout.flush()
        os._exit(0)
    """)
    assert (result.returncode, result.stdout) == (0, "[]\n"), result.stderr
    assert result.stderr.count("wandb was imported before install()") == 1


@pytest.mark.slow
def test_exec_runs_a_script_as_python_would_and_its_children_get_the_drop_ins(tmp_path):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("theirs = True")
    script = """
        import multiprocessing, os, sys
        import sitecustomize, wandb

        def work(run, key):
            assert wandb.__name__ == "runstore.compat.wandb"
            run.log({key: 1})

        if __name__ == "__main__":
            print(sys.argv, os.path.basename(sys.path[0]), sitecustomize.theirs, flush=True)
            os.chdir("site")
            run = wandb.init(id="r")
            wandb.save("*.txt")
            for method in ("spawn", "fork"):
                child = multiprocessing.get_context(method).Process(target=work, args=(run, method))
                child.start()
                child.join()
            open("late.txt", "w").write("late")
            raise ValueError("it broke")
    """
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.getenv("PYTHONPATH")]))
    result = execute(script, "--store", "x", "--help", options=["--store", "s"], PYTHONPATH=path)
    assert result.stdout == "['project/train.py', '--store', 'x', '--help'] project True\n"
    assert result.returncode == 1
    stored = runstore.open("s").run("r")
    assert (stored.status, stored.files()) == ("failed", ["late.txt"]), result.stderr
    assert stored.results() == {"spawn": 1, "fork": 1}
    assert stored.provenance()["source_files"] == ["train.py"]


@pytest.mark.parametrize(
    "opening",
    [
        pytest.param(
            "wandb.login(sys.argv[2]); log = wandb.init(config=config).log", marks=pytest.mark.slow
        ),
        pytest.param(
            f"log = wandb.init(config=config).log; comet_ml.login(api_key='{KEYS[0]}')",
            marks=pytest.mark.slow,
        ),
        f"e = comet_ml.Experiment('{KEYS[0]}'); e.log_parameters(config); log = e.log_metrics",
    ],
)
def test_api_keys_are_nowhere_in_the_store(store, opening):
    script = f"""
        import argparse, os, sys, comet_ml, wandb
        config = argparse.Namespace(lr=1, auth=sys.argv[2], deep={{"wandb_key": os.environ["K"]}})
        {opening}
        print(config.auth, os.environ["WANDB_API_KEY"])
        log({{"arguments": str(config)}})
        raise ValueError(os.environ["COMET_API_KEY"])
    """
    variables = {"WANDB_API_KEY": KEYS[1], "COMET_API_KEY": KEYS[2], "K": KEYS[3]}
    result = execute(script, "-k", KEYS[0], **variables)
    assert all(key in result.stdout + result.stderr for key in KEYS[:3]), result.stderr
    stored = store.run(store.runs()["run_id"].item())
    assert stored.config == {"lr": 1, "auth": "<hidden>", "deep": {"wandb_key": "<hidden>"}}
    stored.export("out")
    everything = [file.read_text() for file in Path("out").rglob("*") if file.is_file()]
    everything += store.sql("select payload from events")["payload"].to_list()
    assert any("import argparse" in text for text in everything)
    assert not [text for text in everything if "0123456789abcdef" in text]
