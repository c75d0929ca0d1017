"""Values in strict JSON's types, for the command, the dashboard and exported folders."""

import json
import math
from collections.abc import Callable
from typing import Any


def plain(value: Any, convert: Callable[[Any], Any] = lambda other: other) -> Any:
    """Return nested values with NaN and the infinities as text, since JSON has none.

    `convert` is given each value that is not a float, dict, list or tuple.
    """
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, dict):
        return {str(key): plain(item, convert) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, convert) for item in value]
    return convert(value)
