import csv
import io
import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

COMMAND = [str(Path(sys.executable).with_name("runstore"))]


def cli(*arguments, **options):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, **options)


@pytest.fixture
def logged(init):
    with init(name='a\x1b[31m, "b"', config={"lr": 0.1}, maximize="acc", tags=["t"]) as run:
        run.log({"acc": 0.1 + 1e-12, "nan": math.nan, "note": "text"}, step=7)
        run.checkpoint()


def test_ls_in_each_format(logged, root, monkeypatch):
    monkeypatch.delenv("RUNSTORE_DIR")
    table, as_csv, as_json = (
        cli("ls", "--store", root, "--format", form).stdout for form in ("table", "csv", "json")
    )
    assert table.splitlines()[2].split()[:6] == [
        "r",
        "default",
        "a\\x1b[31m,",
        '"b"',
        "finished",
        "7",
    ]
    for (row,) in (csv.DictReader(io.StringIO(as_csv)), json.loads(as_json)):
        assert (row["name"], float(row["lr"])) == ('a\x1b[31m, "b"', 0.1)


@pytest.mark.slow
def test_show_in_each_format(logged):
    table = cli("show", "r").stdout
    assert "\x1b" not in table
    assert {"Config", "Attempts", "Metrics", "Checkpoints", "Values"} < set(table.splitlines())
    shown = json.loads(cli("show", "r", "--format", "json").stdout)
    assert (shown["config"], shown["checkpoints"][0]["score"]) == ({"lr": 0.1}, 0.1 + 1e-12)
    assert "run,0,status,finished" in cli("show", "r", "--format", "csv").stdout.splitlines()


@pytest.mark.slow
def test_sql_gives_exact_numbers_and_strict_json(logged):
    query = "select value from metrics order by key"
    assert cli("sql", query, "--format", "csv").stdout == f"value\n{0.1 + 1e-12}\nNaN\n"
    found = json.loads(cli("sql", "-", "--format", "json", input=query).stdout)
    assert found == [{"value": 0.1 + 1e-12}, {"value": "NaN"}]


@pytest.mark.slow
def test_compact_says_what_it_did(spawn, root):
    spawn(id="r").kill()
    assert cli("compact").stdout == "Compacted 1 event.\n"
    assert not list(root.rglob("*.wal"))


@pytest.mark.slow
def test_an_empty_store_lists_its_header():
    assert cli("ls").stdout.split()[:2] == ["run_id", "project"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["sql", "selec 1"], "syntax error"),
        (["sql", "select nope from runs"], '"nope" not found'),
        (["sql", "select '\udcff'"], "UTF-8"),
        (["sql", "select 'infinity'::timestamp"], "out of range"),
        (["show", "nobody"], "no run 'nobody'"),
        (["ls", "--store", "typo"], "does not exist"),
        (["compact", "--store", __file__], "it is a file"),
        (["demo", "--store", __file__], "it is a file"),
        (["ls", "--format", "xml"], "'xml' is not one of"),
    ],
)
def test_bad_input_names_its_cause_in_one_line(arguments, cause):
    result = cli(*arguments)
    assert result.returncode != 0
    assert cause in result.stderr
    assert result.stderr.count("\n") == 1


@pytest.mark.slow
def test_a_closed_pipe_ends_quietly():
    command = [*COMMAND, "sql", "from range(200000)", "--format", "csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"range\n"
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.slow
def test_checkpoints_are_listed_and_exported(init):
    with init() as run:
        run.register(params=(params := {}))
        for step, name in ((1, None), (2, "1"), (3, None)):
            params["w"] = np.full(2, step)
            run.checkpoint(step, name=name)
    listed = json.loads(cli("checkpoint", "ls", "r", "--format", "json").stdout)
    assert [row["step"] for row in listed] == [1, 2, 3]
    for which, step in (("2", 2), ("1", 2), ("last", 3)):
        cli("checkpoint", "export", "r", "p.safetensors", "--which", which, "--only", "params")
        assert load_file("p.safetensors")["w"].tolist() == [step, step]
    assert "no run 'x'" in cli("checkpoint", "ls", "x").stderr


@pytest.mark.slow
def test_rm_undelete_and_gc(logged, store):
    for command, left in (("rm", 0), ("undelete", 1), ("rm", 0)):
        assert (cli(command, "r").returncode, len(store.runs())) == (0, left)
    planned = cli("gc", "--dry-run").stdout
    assert planned.endswith("Deleted or overwritten runs: r\n")
    assert cli("gc").stdout == planned.replace("Would remove", "Removed")
    assert "since gc ran" in cli("undelete", "r").stderr


@pytest.mark.parametrize(
    ("words", "arguments"),
    [
        ("plot", "KEY [RUN]..."),
        ("export", "[RUN]... TARGET"),
        ("tag", "RUN TAG..."),
        ("checkpoint ls", "[RUN]"),
    ],
)
def test_a_usage_line_has_the_arguments_as_the_docs_write_them(words, arguments):
    usage = cli(*words.split(), "--help").stdout.splitlines()[0]
    assert usage == f"Usage: runstore {words} [OPTIONS] {arguments}"


def test_the_list_of_commands_cuts_no_sentence_short():
    listed = " ".join(cli("--help").stdout.partition("Commands:")[2].split())
    assert "config, attempts, metrics and checkpoints. best" in listed
    assert "..." not in listed


def test_exec_says_that_it_takes_no_program():
    result = cli("exec", "sh", "train.sh")
    assert (result.returncode, "exec takes what would follow python" in result.stderr) == (1, True)


@pytest.mark.slow
def test_json_is_valid_on_an_ascii_stdout(init, monkeypatch):
    name = "\N{LATIN SMALL LETTER E WITH ACUTE}\N{GREEK SMALL LETTER ALPHA}\N{ROCKET}"
    init(name=name).finish()
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert json.loads(cli("ls", "--format", "json").stdout)[0]["name"] == name
    assert "\\xe9\\u03b1\\U0001f680" in cli("ls").stdout


def test_a_command_works_with_stdout_closed(logged):
    result = subprocess.run(["sh", "-c", '"$0" ls >&-', *COMMAND], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
