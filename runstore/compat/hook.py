"""The import hook that gives the drop-ins the names of the real packages."""

import os
import sys
from collections.abc import Iterator
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from runstore.compat.unsupported import Unsupported
from runstore.errors import warn

DROP_INS = {
    "wandb": "runstore.compat.wandb",
    "comet_ml": "runstore.compat.comet",
    "torch.utils.tensorboard": "runstore.compat.tensorboard",
    "tensorboardX": "runstore.compat.tensorboardx",
}
STARTUP = str(Path(__file__).with_name("startup"))


def install() -> None:
    """Have wandb, comet_ml, torch.utils.tensorboard and tensorboardX import as the drop-ins.

    Call it before those imports. It holds whether or not the real packages are installed, and,
    through PYTHONPATH, in the Python processes that this one starts.
    """
    folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if folders[0] != STARTUP:
        os.environ["PYTHONPATH"] = os.pathsep.join([STARTUP, *filter(None, folders)])
    if _FINDER in sys.meta_path:
        return
    sys.meta_path.insert(0, _FINDER)
    for name in [name for name in sys.modules if _package_of(name)]:
        del sys.modules[name]
        if name in DROP_INS:
            parent, _, own = name.rpartition(".")
            getattr(sys.modules.get(parent), "__dict__", {}).pop(own, None)
            warn(f"{name} was imported before install(): code that has it still uses the real one")


class _Finder:
    """Finds and loads a drop-in, or a submodule of one, for the import system."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Claim the real packages' names."""
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if _package_of(name) else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, blank: ModuleType) -> None:
        """Put the drop-in in sys.modules, from where the import takes its result."""
        name = blank.__name__
        package = str(_package_of(name))
        module = import_module(DROP_INS[package])
        for part in name.removeprefix(package).split(".")[1:]:
            member = getattr(module, part, None)
            module = member if isinstance(member, ModuleType) else Unsupported(name)
        module.__spec__ = module.__spec__ or blank.__spec__
        vars(module).setdefault("__path__", [])
        sys.modules[name] = module

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        """Report the drop-ins as installed, since frameworks ask for a package's version."""
        wanted = str(getattr(context, "name", None)).lower().replace("-", "_")
        for package, drop_in in DROP_INS.items():
            if wanted == package.lower() and "." not in package:
                yield _distribution(package, import_module(drop_in).__version__)


def _distribution(name: str, version: str) -> Any:
    from importlib.metadata import Distribution

    class StandIn(Distribution):
        def read_text(self, filename: str) -> str | None:
            return f"Name: {name}\nVersion: {version}\n" if filename == "METADATA" else None

        def locate_file(self, path: Any) -> Any:
            return Path(__file__).parent / path

    return StandIn()


def _package_of(name: str) -> str | None:
    return next((package for package in DROP_INS if f"{name}.".startswith(f"{package}.")), None)


_FINDER = _Finder()
