"""Arithmetic on metrics, such as `"val/loss" - "train/loss"`.

The text is parsed into a tree of a few kinds of node. It is never run as code.
"""

import ast
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from runstore.errors import InvalidError
from runstore.query.analysis.thinning import Numbers

MAX_LENGTH = 500  # characters

_OPERATORS: dict[type, np.ufunc] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
}
_FUNCTIONS: dict[str, np.ufunc] = {
    "abs": np.absolute,
    "exp": np.exp,
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "max": np.maximum,
    "min": np.minimum,
    "sqrt": np.sqrt,
}
_ALLOWED = f"numbers, keys in quotes, step, + - * / ** and {', '.join(_FUNCTIONS)}"

_Term = Callable[[Numbers, Mapping[str, Numbers]], Any]


class Expression:
    """A parsed expression, with its `text` and the `keys` of the metrics that it names."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise InvalidError(f"an expression has at most {MAX_LENGTH} characters")
        self.text = text
        self.keys: list[str] = []
        try:
            self._term = self._parse(ast.parse(text.strip(), mode="eval").body)
        except InvalidError:
            raise
        except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError):
            raise InvalidError(f"{text!r} is not an expression, which has {_ALLOWED}") from None
        if not self.keys:
            raise InvalidError(f"the expression {text!r} names no metric")

    def at(self, steps: Numbers, values: Mapping[str, Numbers]) -> Numbers:
        """Return its value at each step, from the value that each key has there."""
        with np.errstate(all="ignore"):
            return np.asarray(self._term(steps.astype(np.float64), values))

    def _parse(self, node: ast.expr) -> _Term:
        match node:
            case ast.Name("step"):
                return lambda steps, _: steps
            case ast.Name(key) | ast.Constant(str(key)):
                self.keys += [key] * (key not in self.keys)
                return lambda _, values: values[key]
            case ast.Constant(int(given) | float(given)):
                number = float(given)
                return lambda *_: number
            case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
                return self._call(_OPERATORS[type(sign)], [operand])
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                return self._call(_OPERATORS[type(operator)], [left, right])
            case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
                if len(arguments) != (needed := _FUNCTIONS[name].nin):
                    raise InvalidError(f"{name} takes {needed} argument{'s' * (needed > 1)}")
                return self._call(_FUNCTIONS[name], arguments)
        raise InvalidError(f"{ast.unparse(node)} cannot be in an expression, which has {_ALLOWED}")

    def _call(self, function: np.ufunc, arguments: list[ast.expr]) -> _Term:
        terms = [self._parse(argument) for argument in arguments]
        return lambda steps, values: function(*[term(steps, values) for term in terms])
