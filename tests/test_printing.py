"""No state of stdout or stderr stops a run."""

import io
import os
import sys

import numpy as np
import pytest

import runstore
from tests.support import python

ALPHA = "\N{GREEK SMALL LETTER ALPHA}"


def talk(init):
    """Does all that prints."""
    with init(quiet=False, echo=True, confirm=True, config={ALPHA: ALPHA}, store=ALPHA) as run:
        meters = run.meters(1, checkpoint_every=1)
        for _ in meters:
            meters.add({ALPHA: 1})
        run.log({ALPHA: 2, "text": ALPHA, "array": np.ones(2)}, progress=True)
        run.restore()
        run.log({ALPHA: 3})
    assert runstore.open(ALPHA).run("r").results()[ALPHA] == 3


def closed():
    (stream := io.StringIO()).close()
    return stream


def broken():
    reading, writing = os.pipe()
    os.close(reading)
    return io.TextIOWrapper(io.FileIO(writing, "w"), write_through=True)


def test_what_a_stream_cannot_encode_is_escaped(init, monkeypatch):
    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, io.TextIOWrapper(io.BytesIO(), "ascii"))
    talk(init)
    shown, notices = (stream.buffer.getvalue().decode() for stream in (sys.stdout, sys.stderr))
    for line in ("\\u03b1  '\\u03b1'", "step 1/1 | \\u03b1 1 |", "step 2 | \\u03b1 2 |"):
        assert line in shown
    assert "\\u03b1\n" in notices


@pytest.mark.parametrize("stream", [closed, broken, lambda: None])
def test_a_closed_or_broken_stream_is_passed_over(init, monkeypatch, stream):
    for name in ("stdin", "stdout", "stderr"):
        monkeypatch.setattr(sys, name, stream())
    talk(init)


@pytest.mark.slow
def test_a_warning_on_a_closed_stderr_does_not_raise():
    result = python("""
        import sys, runstore
        with runstore.init() as run:
            sys.stderr.close()
            run.log({"bad": object(), "x": 1}, skip_invalid=True)
            print(run.last("x"))
    """)
    assert result.stdout == "1.0\n"
