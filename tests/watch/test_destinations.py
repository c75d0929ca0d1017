"""The terminal and `--exec`. tests/system/test_notify.py has `--notify`."""

import json
import sys
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

from runstore.cli.commands import app
from runstore.watch import destinations, state
from tests.support import wait_until

ODD = "$(touch made) `touch made`; '\" \x1b[2J\0\u202e é\nnext"
SPELLED_OUT = "$(touch made) `touch made`; '\" \\x1b[2J\\x00\\u202e é"


def watch(*arguments, code=0):
    result = CliRunner().invoke(app, ["watch", "--once", *arguments], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def test_a_printed_alert_is_one_line_that_cannot_drive_the_terminal(run):
    run.alert("Hm", ODD)
    assert watch().stdout.split(" UTC  ")[1] == f"Run r: Hm. {SPELLED_OUT}\\nnext\n"
    assert watch().output == ""


def test_a_command_gets_logged_text_only_as_data(run):
    run.log({"loss": 1}, 7)
    run.alert(ODD, text := ODD + "x" * 200_000)
    watch("--exec", 'printf %s "$RUNSTORE_ALERT_STEP $RUNSTORE_ALERT_TITLE" > title; cat > stdin')
    assert Path("title").read_text() == f"7 Run r: {SPELLED_OUT}\nnext"
    whole = Path("stdin").read_text()
    assert (json.loads(whole)["text"], whole[:-1].isprintable()) == (text, True)
    assert not Path("made").exists()


@pytest.mark.slow
def test_a_command_that_fails_is_run_again_and_never_shown_or_stored(run, root):
    run.alert("Hm")
    line = "echo >> tries; test -e mended # hunter2"
    said = watch("--exec", line, code=1).output
    assert "--exec 1 did not take 'Run r: Hm': it has ended with the exit code 1" in said
    (file,) = state.folder_for(root).iterdir()
    assert "hunter2" not in f"{said} {file} {file.read_text()}"
    Path("mended").touch()
    assert [watch("--exec", line).output for _ in range(2)] == ["", ""]
    assert Path("tries").read_text() == "\n\n"


@pytest.mark.slow
def test_a_command_that_hangs_is_killed_with_its_children(run, monkeypatch):
    run.alert("Hm")
    monkeypatch.setattr(destinations, "TIMEOUT", 1)
    assert "has not ended" in watch("--exec", "sleep 999 & echo $! > pid; wait", code=1).output

    def is_gone():
        try:
            return psutil.Process(int(Path("pid").read_text())).status() == "zombie"
        except psutil.NoSuchProcess:
            return True

    wait_until(is_gone)


@pytest.mark.parametrize("wrong", ["--every=0", "--every=nan", "--stall=-1", "json://hunter2@host"])
def test_a_wrong_argument_is_refused_and_not_quoted(wrong):
    assert "hunter2" not in watch(wrong, code=2).output


def test_notify_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    with pytest.raises(ImportError, match="extra 'notify'"):
        watch("--notify", "json://127.0.0.1")
