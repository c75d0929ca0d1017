"""Converting between datetimes and the microseconds since 1970 in which times are stored."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta

from runstore.errors import InvalidError

_EPOCH = datetime.fromtimestamp(0, UTC)


def microseconds(time: object, what: str) -> int:
    """Return a user's datetime or text as microseconds. A time without a zone is in UTC."""
    if isinstance(time, str):
        with suppress(ValueError):
            time = datetime.fromisoformat(time.removesuffix(" UTC"))
    if not isinstance(time, datetime):
        raise InvalidError(f"{what} must be a datetime or like '2026-03-01 14:30', not {time!r}")
    try:
        in_utc = time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC)
    except OverflowError:
        raise InvalidError(f"{what} is out of range: {time}") from None
    return (in_utc - _EPOCH) // timedelta(microseconds=1)


def as_datetime(microseconds: int) -> datetime:
    """Return a stored time as a datetime in UTC."""
    return _EPOCH + timedelta(microseconds=microseconds)
