"""YAML with Python's objects in it, read as plain data. An odd entry costs only itself."""

import struct
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import yaml

# The `struct` code for each of NumPy's types of number.
_CODES = {"b1": "?", "f2": "e", "f4": "f", "f8": "d"}
_CODES |= {"i1": "b", "i2": "h", "i4": "i", "i8": "q", "u1": "B", "u2": "H", "u4": "I", "u8": "Q"}


class DataLoader(yaml.SafeLoader):
    """Reads a tagged value, such as a Python object, as the plain data under its tag."""

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        """A scalar that does not fit its type, such as the date 2024-13-01, stays text."""
        if node in self.recursive_objects and node not in self.constructed_objects:
            return "<cycle>"
        try:
            return super().construct_object(node, deep)
        except (yaml.YAMLError, ValueError, LookupError, AttributeError):
            if not isinstance(node, yaml.ScalarNode):
                raise
            self.constructed_objects[node] = node.value
            return node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Hashable, Any]:
        """A key that is a list or an object is replaced by text."""
        if not isinstance(node, yaml.MappingNode):
            return super().construct_mapping(node, deep)
        self.flatten_mapping(node)
        mapping = {}
        for key_node, value_node in node.value:
            key = self.construct_object(key_node, deep=True)
            if isinstance(key, list) and all(isinstance(part, Hashable) for part in key):
                key = str(tuple(key))
            elif not isinstance(key, Hashable):
                key = f"<the key in line {key_node.start_mark.line + 1}>"
            mapping[key] = self.construct_object(value_node, deep)
        return mapping


def _as_data(loader: DataLoader, tag: str, node: Any) -> Any:
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    if not isinstance(node, yaml.SequenceNode):
        return node.value or tag.rpartition(":")[2]
    parts = loader.construct_sequence(node, deep=True)
    if tag.endswith("multiarray.scalar"):  # a NumPy number: its type, and then its bytes
        with suppress(AttributeError, LookupError, TypeError, struct.error):
            order = ">" if ">" in parts[0].get("state", ()) else "<"
            return struct.unpack(order + _CODES[parts[0]["args"][0]], parts[1])[0]
    return parts


DataLoader.add_multi_constructor("", _as_data)
