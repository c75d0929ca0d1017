"""A contract for import-linter: importing some modules must not load some packages.

import-linter's own contracts also count an import inside a function, which is how such a module
is meant to use a heavy package.
"""

import linecache
from collections import deque
from pathlib import Path

from importlinter import Contract, ContractCheck, fields, output


class LightImports(Contract):
    modules = fields.ListField(subfield=fields.StringField())
    heavy = fields.ListField(subfield=fields.StringField())

    def check(self, graph, verbose):
        chains = {module: [module] for module in self.modules}
        waiting = deque(chains)
        while waiting:
            module = waiting.popleft()
            for loaded in _loaded_by(graph, module) - chains.keys():
                chains[loaded] = [*chains[module], loaded]
                waiting.append(loaded)
        broken = [chains[package] for package in self.heavy if package in chains]
        return ContractCheck(kept=not broken, metadata={"chains": broken})

    def render_broken_contract(self, check):
        for chain in check.metadata["chains"]:
            output.print_error(" -> ".join(chain))


def _loaded_by(graph, module):
    """Its package, and what it imports on a line that is not indented."""
    path = Path(*module.split("."))
    file = str(path / "__init__.py" if path.is_dir() else path.with_suffix(".py"))
    loaded = {module.rpartition(".")[0] or module}
    for imported in graph.find_modules_directly_imported_by(module):
        for place in graph.get_import_details(importer=module, imported=imported):
            if not linecache.getline(file, place["line_number"]).startswith(" "):
                loaded.add(imported)
    return loaded
