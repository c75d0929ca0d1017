import logging
import os
import pty
import signal
import subprocess
import sys

import pytest
from jupyter_client.manager import start_new_kernel

from runstore.record.capture.screen import Screen
from tests.support import python


def lines(store, where="true"):
    return store.sql(f"select text from console where {where} order by seq")["text"].to_list()


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("a\n\nb\r\nc", ["a", "", "b", "c"]),
        ("\r1%\r50%\r100%\ndone\n", ["100%", "done"]),
        ("\x1b[31mred\x1b[0m \x1b]8;;url\x1b\\link\n", ["red link"]),
        ("1/9\b\b\b2/9\b\b\b9/9\n", ["9/9"]),
        ("\rout 0\n\rin 1\x1b[A\n\rin 2\x1b[A\n\r    \x1b[A\rout 1\n", ["out 1"]),
        ("\rbar 1\r     \rmessage\n\rbar 2", ["message", "bar 2"]),
    ],
)
def test_redraws_are_collapsed(written, shown):
    screen = Screen()
    assert screen.feed(written) + screen.close() == shown


def test_a_finished_bar_comes_out_once_it_has_rested():
    screen = Screen()
    assert [screen.feed("\rbar\n\rnext"), screen.tick(), screen.tick()] == [[], [], ["bar"]]


def test_output_and_records_are_each_captured_once_and_still_shown(store):
    result = python("""
        import logging, sys, runstore
        from loguru import logger
        from tqdm import trange
        print("before")
        with runstore.init(id="r", quiet=True):
            logging.basicConfig(level="INFO")
            print("out", 1)
            logging.getLogger("net").info("hello %s", "there")
            logging.debug("below the level")
            logger.debug("from loguru")
            logger.info("through both")
            for _ in trange(3, mininterval=0, desc="outer"):
                for _ in trange(50, mininterval=0, leave=False):
                    pass
            try:
                1 / 0
            except ZeroDivisionError:
                logging.exception("caught")
        print("after")
    """)
    assert (result.stdout, result.stderr.count("INFO:net:hello there")) == (
        "before\nout 1\nafter\n",
        1,
    )
    assert lines(store, "stream = 'stdout'") == ["out 1"]
    (bar,) = lines(store, "stream = 'stderr'")
    assert bar.startswith("outer: 100%")
    *records, failure = store.sql(
        "select level, logger, text from console where stream = 'log' order by seq"
    ).rows()
    assert records == [
        ("INFO", "net", "hello there"),
        ("DEBUG", "__main__", "from loguru"),
        ("INFO", "__main__", "through both"),
    ]
    assert failure[2].endswith("ZeroDivisionError: division by zero")


def test_a_printed_line_survives_sigkill(store):
    result = python(
        "import os, runstore; runstore.init(); print('last words'); os.kill(os.getpid(), 9)"
    )
    assert (result.returncode, lines(store)) == (-signal.SIGKILL, ["last words"])


def test_a_failure_has_its_traceback(init, store):
    with pytest.raises(KeyError), init():
        {}["missing"]
    assert '{}["missing"]' in store.sql("select traceback from attempts").item()


def test_each_open_run_hears_and_the_last_puts_all_back(init, store):
    before = dict(vars(sys.stdout)), logging.Logger.callHandlers
    first, second = (init(id=name, capture="console") for name in "ab")
    print("both")
    first.finish()
    print("one")
    second.finish()
    assert (lines(store, "run_id = 'a'"), lines(store, "run_id = 'b'")) == (
        ["both"],
        ["both", "one"],
    )
    assert (vars(sys.stdout), logging.Logger.callHandlers) == before


def test_a_terminal_stays_one_and_pdb_works(store):
    script = "import sys, runstore\nrunstore.init()\nbreakpoint()\nprint('on')"
    ours, theirs = pty.openpty()
    os.write(ours, b"p sys.stdout.isatty(), 6 * 7\nc\n")
    subprocess.run(
        [sys.executable, "-c", script],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        timeout=60,
        check=True,
    )
    assert b"(True, 42)" in os.read(ours, 10_000)
    assert lines(store)[-1].endswith("on")


@pytest.mark.slow
def test_a_notebooks_output_stays_in_its_cells(store, monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    manager, client = start_new_kernel()
    shown = []

    def hear(message):
        shown[-1].append(message["content"].get("text", ""))

    try:
        for cell in (
            "import runstore; run = runstore.init(quiet=True)",
            "print('hi')",
            "run.finish()",
        ):
            shown.append([])
            reply = client.execute_interactive(cell, output_hook=hear, timeout=60)
            assert reply["content"]["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert (["".join(texts) for texts in shown], lines(store)) == (["", "hi\n", ""], ["hi"])


TEE = """
class Tee:
    def __init__(self, *streams):
        self.streams = streams
    def write(self, text):
        for stream in self.streams:
            stream.write(text)
    def flush(self):
        for stream in self.streams:
            stream.flush()
    def __getattr__(self, name):
        return getattr(self.streams[0], name)
"""
WRAPPERS = [
    "io.TextIOWrapper(old.buffer, encoding='utf-8')",
    "io.TextIOWrapper(old.detach(), encoding='utf-8', line_buffering=True)",
    "codecs.getwriter('utf-8')(old.buffer)",
    "Tee(old, open('copy', 'w'))",
    "Tee(io.TextIOWrapper(old.buffer, encoding='utf-8', write_through=True))",
    "open(old.fileno(), 'w', encoding='utf-8', closefd=False)",
]


@pytest.mark.parametrize("name", ["stdout", pytest.param("stderr", marks=pytest.mark.slow)])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_stream_that_is_wrapped_anew_is_captured_once(store, monkeypatch, wrapper, name):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    result = python(f"""
import codecs, io, logging, sys, runstore
{TEE}
def say(text):
    print(text, file=sys.{name})
with runstore.init(id="r", quiet=True, capture=["console"]):
    say("before")
    old = sys.{name}
    sys.{name} = {wrapper}
    say("after \\u03b1")
    logging.basicConfig(stream=sys.{name})
    logging.warning("a record")
    say("flushed")
    sys.{name}.flush()
    with runstore.init(id="other", quiet=True, capture=["console"]):
        say("for both")
    say("last")
""")
    written = ["before", "after \u03b1", "flushed", "for both", "last"]
    assert sorted(getattr(result, name).splitlines()) == sorted([*written, "WARNING:root:a record"])
    assert lines(store, f"run_id = 'r' and stream = '{name}'") == written
    assert lines(store, "run_id = 'r' and stream = 'log'") == ["a record"]
    assert lines(store, "run_id = 'other'") == ["for both"]


def test_a_new_wrapper_that_has_flushed_loses_no_line_to_a_kill(store):
    python("""
        import io, os, sys, runstore
        runstore.init(id="r", quiet=True, capture=["console"])
        sys.stdout = io.TextIOWrapper(sys.stdout.buffer)
        print("first", flush=True)
        print("second")
        os._exit(0)
    """)
    assert lines(store) == ["first", "second"]


def test_bytes_and_redirected_output_are_not_captured(store):
    python("""
        import contextlib, io, sys, runstore
        from runstore.record.capture.console import tap
        with runstore.init(id="r", quiet=True, capture=["console"]):
            sys.stdout.buffer.write(b"binary\\n")
            for elsewhere in (io.StringIO(), open("file", "w")):
                with contextlib.redirect_stdout(elsewhere):
                    tap.tick()
                    print("elsewhere", flush=True)
            print("shown")
    """)
    assert lines(store) == ["shown"]
