"""`runstore alias`, and what the other commands do with aliases."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file
from typer.testing import CliRunner

from runstore.cli.commands import app
from runstore.errors import InvalidError, NotFoundError


def cli(*arguments, code=0):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def exported(*arguments):
    cli("checkpoint", "export", *arguments, "out.safetensors", "--only", "model")
    return load_file("out.safetensors")["w"].item()


@pytest.fixture(autouse=True)
def _saved(init):
    with init() as run:
        run.register(model=(model := {}))
        for step in (1, 2):
            model["w"] = np.array([step])
            run.checkpoint(step)


def test_setting_listing_and_removing():
    assert "a/b now points to step 1 of run r." in cli("alias", "a/b", "r", "--which", "1")
    cli("alias", "old", "a/b")
    cli("alias", "a/b", "r")
    assert (exported("a/b"), exported("old")) == (2, 1)
    cli("alias", "old", "--remove")
    (listed,) = json.loads(cli("alias", "--format", "json"))
    assert (listed["name"], listed["step"]) == ("a/b", 2)
    assert [move["step"] for move in json.loads(cli("alias", "old", "--format", "json"))] == [
        1,
        None,
    ]
    with pytest.raises(NotFoundError, match="'old' was removed"):
        exported("old")
    for mistaken in (lambda: cli("alias", "a/c"), lambda: exported("a/c")):
        with pytest.raises(NotFoundError, match="did you mean 'a/b'"):
            mistaken()
    for misuse in (["--remove"], ["x", "r", "--remove"], ["x", "--which", "1"]):
        cli("alias", *misuse, code=2)


def test_a_name_of_both_a_run_and_an_alias_is_not_guessed():
    cli("alias", "r", "r", "--which", "1")
    with pytest.raises(InvalidError, match="both a run and an alias"):
        exported("r")
    assert (exported("r", "--alias"), exported("r", "--which", "last")) == (1, 2)


def test_rm_gc_and_du_say_what_an_alias_keeps():
    cli("alias", "release", "r")
    said = "The alias release keeps step 2 of run r on the disk"
    assert said not in cli("du")
    for command in (["rm", "r"], ["gc"], ["du"]):
        assert said in cli(*command)
    assert exported("release") == 2
    assert "Pushed the store log: " in cli("push", "dest")
