"""The errors and warnings of runstore, and helpers that make them.

Every error is an `Error`, and also the built-in exception that a caller would expect.
"""

import sys
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType, UnionType

from runstore.printing import notify


class Error(Exception):
    """The base of everything that runstore raises."""


class InvalidError(Error, ValueError):
    """An argument has the right type and an unusable value."""


class UnsupportedError(Error, TypeError):
    """An argument or a logged value has a type that cannot be used."""


class NotFoundError(Error, KeyError):
    """There is no such run, key, checkpoint or file."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError would put the message in quotes


class NoAttributeError(Error, AttributeError):
    """A config has no entry of that name, or an attribute cannot be assigned."""


class NoFileError(Error, FileNotFoundError):
    """The path holds no store, or no file."""


class ExistsError(Error, FileExistsError):
    """The id is taken and resuming was ruled out."""


class StateError(Error, RuntimeError):
    """The run cannot do that now: it is finished, open elsewhere or only attached."""


class MismatchError(Error, RuntimeError):
    """A checkpoint does not fit the objects that it is loaded into."""


class StorageError(Error, OSError):
    """The file system refused, or the store is in a format that this version cannot read."""


class DamageError(StorageError):
    """A stored file is missing or fails its checksum."""


class QueryError(Error, ValueError):
    """DuckDB refused a query."""


class MissingError(Error, ImportError):
    """An optional dependency is not installed."""


class RunstoreWarning(UserWarning):
    """Something that the user should know, but that need not stop the program."""


def warn(message: str) -> None:
    """Issue a `RunstoreWarning` from the user's line that called runstore, if there is one."""
    caller: FrameType | None = sys._getframe(1)
    while caller and not _is_the_users(caller):
        caller = caller.f_back
    frame = caller or sys._getframe(1)
    try:
        warnings.warn_explicit(
            f"runstore: {message}",
            RunstoreWarning,
            frame.f_code.co_filename,
            frame.f_lineno,
            frame.f_globals.get("__name__", "<string>"),
            frame.f_globals.setdefault("__warningregistry__", {}),
        )
    except ValueError:  # stderr is closed, or cannot encode the message
        notify(message)


def warn_once(said: set[str], message: str, topic: str | None = None) -> None:
    """Warn unless `said` has the topic, which is by default the message itself, and add it."""
    if (topic := message if topic is None else topic) not in said:
        said.add(topic)
        warn(message)


def _is_the_users(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package != "runstore" and package not in sys.stdlib_module_names


def type_name(value: object) -> str:
    """Return the name of a value's type, with its module unless it is a built-in."""
    kind = type(value)
    if kind.__module__ == "builtins":
        return kind.__qualname__
    return f"{kind.__module__}.{kind.__qualname__}"


def check_type(value: object, kind: type | UnionType, rule: str) -> None:
    """Raise unless the value is of that type. The message starts with `rule`."""
    if not isinstance(value, kind):
        raise UnsupportedError(f"{rule}, not {type_name(value)}")


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, as in "1 run" or "1,200 runs"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(names: Collection[str], most: int) -> str:
    """List at most that many names for a message, as in "a, b and 3 more"."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(list(names)[:most]) + more


def first_lines(lines: list[str], most: int, rest: str = "more") -> list[str]:
    """Cut a message's lines to that many, and add one that counts the rest, as "and 3 more"."""
    return [*lines[:most], f"and {len(lines) - most} {rest}"] if len(lines) > most else lines


def suggestion(wanted: str, known: Iterable[str]) -> str:
    """Return the end of a message that offers the nearest name, or "" if none is near."""
    from difflib import get_close_matches

    near = get_close_matches(wanted, list(known), n=1)
    return f"; did you mean {near[0]!r}?" if near else ""


def not_found(message: str, wanted: str, known: Iterable[str]) -> NotFoundError:
    """Make a `NotFoundError` that offers the nearest of the `known` names."""
    return NotFoundError(message + suggestion(wanted, known))


def check_known(
    lacks: str, names: Iterable[str], known: Collection[str], kind: type[Error] = NotFoundError
) -> None:
    """Raise `kind` for the first name that is not known, and offer the nearest that is.

    The message starts with `lacks`, such as "there is no key".
    """
    for name in names:
        if name not in known:
            raise kind(f"{lacks} {name!r}{suggestion(name, known)}")


def warn_if_near(lacks: str, names: Iterable[str], known: Iterable[str]) -> None:
    """Warn of each name that is not known but is near one that is, and so may be misspelt."""
    if wanted := list(names):  # else `known` is not worth collecting
        existing = set(known)
        for name in wanted:
            if name not in existing and (hint := suggestion(name, existing)):
                warn(f"{lacks} {name!r}{hint}")


def no_run(message: str, wanted: str, names: Mapping[str, str | None]) -> NotFoundError:
    """Make the error for an unknown run id. `names` has the name of each run, by its id."""
    if named := sorted(run_id for run_id, name in names.items() if name == wanted):
        ids = ", ".join(named[:5]) + ", ..." * (len(named) > 5)
        return NotFoundError(f"{message}: that is a name, so give the id: {ids}")
    return not_found(message, wanted, names)


def from_later_version(what: object, feature: str) -> StorageError:
    """Make the error for stored data that is not damaged, and that this version cannot read."""
    return StorageError(f"{what} has {feature} of a later version: upgrade runstore")


@contextmanager
def storage_errors(doing: str) -> Iterator[None]:
    """Turn the operating system's errors into ours, saying what was being done."""
    try:
        yield
    except Error:
        raise
    except OSError as error:
        refusal = StorageError(f"cannot {doing}: {error}")
        refusal.errno = error.errno
        raise refusal from error


@contextmanager
def decoding(what: object, kind: type[StorageError] = StorageError) -> Iterator[None]:
    """Raise `kind` for an unexpected error in stored data, which may have passed its checksum.

    Pass `DamageError` only where the data alone can be the cause, since a resume passes over a
    checkpoint that is damaged.
    """
    try:
        yield
    except (Error, OSError, ImportError, Warning):
        raise
    except Exception as error:
        cause = f"{type_name(error)}: {str(error)[:200]}"
        kind = StorageError if isinstance(error, MemoryError) else kind
        raise kind(f"cannot make sense of {what} ({cause})") from error


def as_refusal(error: Exception) -> Error:
    """Turn what reading or converting a user's value has raised into one of our errors.

    It raises what the value has not caused: a run that is over, or our warning made an error.
    """
    if isinstance(error, StateError | RunstoreWarning):
        raise error
    if isinstance(error, Error):
        return error
    try:
        cause = f"{type_name(error)}: {str(error)[:200]}".removesuffix(": ")
    except Exception:
        cause = type_name(error)
    kind = UnsupportedError if isinstance(error, TypeError) else InvalidError
    refusal = kind(f"reading the value raised {cause}")
    refusal.__cause__ = error
    return refusal


@contextmanager
def converting() -> Iterator[None]:
    """Turn whatever the work on a user's value raises into one of our errors."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise as_refusal(error) from error


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import of an optional dependency into an error that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingError(
            f"{purpose} needs {error.name}: install runstore with its extra '{extra}', as in "
            f"pip install '.[{extra}]'"
        ) from error
