"""The `runstore` command. Each subcommand parses, calls the library and prints."""

import io
import os
import re
import sys
import warnings
from typing import NoReturn

from runstore.errors import Error
from runstore.printing import inert, notify


def main() -> None:
    """Run the command. An error that is expected becomes one line and an exit code."""
    import typer

    from runstore.cli.commands import app

    warnings.formatwarning = lambda message, *_, **__: (
        f"warning: {inert(str(message).removeprefix('runstore: '))}\n"
    )
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # it was closed before the command started
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):  # a locale that is not UTF-8 must not crash it
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = app(prog_name="runstore", standalone_mode=False)
        sys.stdout.flush()
    except Error as error:
        _fail(str(error), 1)
    except OSError as error:  # as when the output goes to a full disk
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):  # as under `| head`
            sys.exit(1)
        _fail(str(error), 1)
    except typer.Abort:
        _fail("aborted", 1)
    except typer.TyperException as error:
        if type(error).__name__ == "NoArgsIsHelpError":
            print(error.format_message(), file=sys.stderr)
            sys.exit(error.exit_code)
        _fail(error.format_message(), error.exit_code)
    sys.exit(code)


def _fail(message: str, code: int) -> NoReturn:
    # DuckDB quotes the query under its message, with a caret that needs a line of its own.
    lines = re.sub(r"\n+LINE \d+:.*\n *\^+", "", message).split("\n")
    notify(inert(" ".join(filter(None, map(str.strip, lines)))))
    sys.exit(code)
