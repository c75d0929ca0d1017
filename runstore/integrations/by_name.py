"""Makes "runstore" a name that the Trainer's `report_to` and Accelerate's `log_with` accept.

Neither library has an entry point. Each has a table of names, and this adds to it once its module
is imported, without importing it. "all" stands for another list, which stays as it is.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

NAME = "runstore"


def register() -> None:
    """Add the name to the tables that are loaded, and to the others when they are."""
    for name, add in _TABLES.items():
        if module := sys.modules.get(name):
            add(module)
    sys.meta_path.insert(0, _Finder())


def _add_to_transformers(module: ModuleType) -> None:
    class RunstoreCallback:
        def __new__(cls) -> Any:
            return import_module("runstore.integrations.transformers").ReportTo()

    getattr(module, "INTEGRATION_TO_CALLBACK", {}).setdefault(NAME, RunstoreCallback)


def _add_to_accelerate(module: Any) -> None:
    if not hasattr(module, "register_tracker_class") or NAME in module.LOGGER_TYPE_TO_CLASS:
        return

    class RunstoreTracker(module.GeneralTracker):
        name = NAME
        requires_logging_directory = False

        def __new__(cls, project: str, /, **arguments: Any) -> Any:
            arguments.setdefault("project", project)
            return import_module("runstore.integrations.accelerate").RunstoreTracker(**arguments)

    module.register_tracker_class(RunstoreTracker)


_TABLES = {
    "transformers.integrations.integration_utils": _add_to_transformers,
    "accelerate.tracking": _add_to_accelerate,
}


class _Finder:
    """Has the other finders find the tables' modules, and wraps the loaders that they give."""

    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Return the module's own spec, with a loader that adds the name afterwards."""
        if name not in _TABLES or name in self._finding or name in sys.modules:
            return None
        from importlib.util import find_spec

        self._finding.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._finding.discard(name)
        if spec and spec.loader:
            loader: Any = _Loader(spec)
            spec.loader = loader
        return spec


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        """Run the module, and then add the name to its table."""
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        _TABLES[self._spec.name](module)
