"""The config file that lies beside a log."""

import ast
import os
from pathlib import Path
from typing import Any

from runstore.errors import InvalidError
from runstore.interchange.imports.report import Reading, refuse_pointer
from runstore.values import text_files
from runstore.values.config import config_files
from runstore.values.config.plain import merged, plain_config

# Where several give a name, the later wins.
_STEMS = ("hyp", "opt", "params", "hyperparameters", "args", "config", "hparams")
NAMES = [stem + suffix for stem in _STEMS for suffix in (".toml", ".json", ".yml", ".yaml")]


def beside(folder: Path, reading: Reading, more: tuple[str, ...] = ()) -> dict[str, Any]:
    """Merge a folder's usual config files and `more`. One that cannot be read is reported."""
    present = {name.lower(): folder / name for name in sorted(os.listdir(folder))}
    paths = [folder / ".hydra/config.yaml", *(present[n] for n in (*more, *NAMES) if n in present)]
    config: dict[str, Any] = {}
    for path in filter(Path.is_file, paths):
        with reading.trying(path):
            with path.open("rb") as file:
                refuse_pointer(file.read(100))
            if path.suffix == ".py":
                values = _assignments(path, reading)
            else:
                values = config_files.read(path, reading.encoding, "--encoding")
            config = merged(config, unpickled(plain_config(values)))
    return config


def unpickled(value: Any) -> Any:
    """Plain data for the tuples, sets and NumPy numbers that jsonpickle has spelled out."""
    if isinstance(value, list):
        return list(map(unpickled, value))
    if not isinstance(value, dict):
        return value
    is_numpy = str(value.get("py/object")).startswith("numpy.")
    for name in ("value", "values") if is_numpy else ("py/tuple", "py/set"):
        if name in value:
            return unpickled(value[name])
    return {name: unpickled(inner) for name, inner in value.items()}


def _assignments(path: Path, reading: Reading) -> dict[str, Any]:
    """What a Python file assigns. It is not run: a value that is no literal is kept as its code."""

    def value_of(node: ast.expr) -> Any:
        match node:
            case ast.Call(func=ast.Name(id="dict"), args=[]):
                return {word.arg or "**": value_of(word.value) for word in node.keywords}
            case ast.Dict():
                pairs = zip(node.keys, node.values, strict=True)
                return {str(value_of(k)) if k else "**": value_of(v) for k, v in pairs}
            case ast.List() | ast.Tuple():
                return list(map(value_of, node.elts))
        try:
            return ast.literal_eval(node)
        except (ValueError, TypeError):
            return ast.unparse(node)

    try:
        module = ast.parse(text_files.decode(path.read_bytes(), reading.encoding, "--encoding"))
    except (SyntaxError, MemoryError) as error:  # the parser's for code that nests too deep
        raise InvalidError(f"it is not Python: {error}") from None
    return {
        target.id: value_of(line.value)
        for line in module.body
        if isinstance(line, ast.Assign)
        for target in line.targets
        if isinstance(target, ast.Name)
    }
