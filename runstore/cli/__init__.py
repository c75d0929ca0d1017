"""The `runstore` command. Each subcommand parses, calls the library and prints."""

import os
import sys
import warnings

from runstore.errors import Error


def main() -> None:
    from runstore.cli.commands import app
    from runstore.cli.tables import inert

    warnings.formatwarning = lambda message, *_, **__: f"warning: {inert(str(message))}\n"
    try:
        app(prog_name="runstore")
    except Error as error:
        lines = map(inert, str(error).splitlines())
        sys.exit("runstore: " + "\n".join(lines))
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
