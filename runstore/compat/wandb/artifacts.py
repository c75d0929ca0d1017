"""Artifacts: files of a run under `artifacts/NAME/vN/`, with versions counted by project.

`artifacts/NAME/vN.json` describes one. It is stored last, so an artifact is whole or absent.
"""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Self

import runstore
from runstore.compat import api_keys
from runstore.compat.entries import as_json
from runstore.compat.link import Link
from runstore.compat.names import as_name
from runstore.compat.unsupported import Nothing, missing_member
from runstore.compat.wandb import current
from runstore.errors import NoFileError, NotFoundError, StateError

_DATA = (
    r"(digest|linked|source)\w*|(created|updated)_at|(distributed_)?id|collection|commit_hash"
    r"|entity|file_count|history_step|incremental|is_link|manifest|project|qualified_name|size"
    r"|state|tags|ttl|url|use_as"
)
_VERSIONS = r"""
    select regexp_extract(path, 'v(\d+)\.json$', 1)::int as version, run_id
    from files join runs using (run_id)
    where project = $1 and starts_with(path, $2)
        and regexp_full_match(path[len($2) + 1:], 'v\d+\.json')
    order by version desc, time desc
"""


class Artifact:
    """Files that go together, for `log_artifact`. Each is taken as it is when it is added."""

    def __init__(
        self,
        name: str,
        type: str,
        description: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        *rest: Any,
        **ignored: Any,
    ) -> None:
        self.name, self.type, self.description = name, type, description
        self.metadata = dict(metadata or {})
        self.aliases: list[str] = []
        self.version: str | None = None
        self._staged: tempfile.TemporaryDirectory[str] | None = None
        self._links: dict[str, Path] = {}  # files that the script has promised not to change
        self._references: dict[str, str] = {}
        self._values: dict[str, Any] = {}
        self._home: tuple[Path, str, str] | None = None  # store, run id and folder, once logged

    def add_file(
        self,
        local_path: str | os.PathLike[str],
        name: str | None = None,
        is_tmp: bool = False,
        skip_cache: bool = False,
        policy: str | None = "mutable",
        overwrite: bool = False,
    ) -> None:
        import shutil

        if not (file := Path(local_path)).is_file():
            raise NoFileError(f"cannot add {os.fspath(local_path)!r} to an artifact: it is no file")
        if policy == "immutable":
            self._links[as_name(name or file.name)] = file.absolute()
        else:
            shutil.copyfile(file, self._stage(name or file.name))

    def add_dir(
        self,
        local_path: str | os.PathLike[str],
        name: str | None = None,
        skip_cache: bool = False,
        policy: str | None = "mutable",
        merge: bool = False,
    ) -> None:
        if not os.path.isdir(local_path):
            raise NoFileError(
                f"cannot add {os.fspath(local_path)!r} to an artifact: it is no folder"
            )
        for file in sorted(Path(local_path).rglob("*")):
            if file.is_file():
                self.add_file(file, f"{name or ''}/{file.relative_to(local_path)}", policy=policy)

    @contextmanager
    def new_file(
        self, name: str, mode: str = "x", encoding: str | None = None, policy: str = "mutable"
    ) -> Iterator[IO[Any]]:
        with self._stage(name).open(mode, encoding=encoding) as file:
            yield file

    def add_reference(self, uri: str, name: str | None = None, *rest: Any, **ignored: Any) -> None:
        """Only the address is kept."""
        self._references[name or uri.rpartition("/")[2]] = uri

    def add(self, obj: Any, name: str, overwrite: bool = False) -> None:
        """A table or an image, which is logged as the value `artifacts/NAME/vN/name`."""
        self._values[name] = obj

    def __setitem__(self, name: str, obj: Any) -> None:
        self.add(obj, name)

    def save(self, *arguments: Any, **keywords: Any) -> None:
        if self._home is None:
            current.needed("Artifact.save()").log_artifact(self)

    def wait(self, timeout: float | None = None) -> Self:
        return self

    def download(self, root: str | os.PathLike[str] | None = None, *rest: Any, **_: Any) -> str:
        """Write out its files, by default into ./artifacts, and return the folder."""
        if self._home is None:
            raise StateError(f"artifact {self.name!r} is not logged yet")
        store, run_id, folder = self._home
        run, target = runstore.open(store).run(run_id), Path(root or f"artifacts/{self.name}")
        target.mkdir(parents=True, exist_ok=True)
        for name in run.files():
            if name.startswith(f"{folder}/"):
                file = target / as_name(name.removeprefix(folder))
                file.parent.mkdir(parents=True, exist_ok=True)
                run.export_file(name, file)
        return os.path.abspath(target)

    def __getattr__(self, name: str) -> Any:
        return missing_member("wandb.Artifact", name, r"[a-z]\w*", _DATA)

    def _stage(self, name: str) -> Path:
        self._staged = self._staged or tempfile.TemporaryDirectory(prefix="runstore-")
        (path := Path(self._staged.name, as_name(name))).parent.mkdir(parents=True, exist_ok=True)
        return path


def store(link: Link, artifact: Artifact, aliases: Iterable[str]) -> None:
    if link.disabled or artifact._home:
        return
    versions = link.sql(_VERSIONS, link.project, _folder_of(artifact.name))
    version = f"v{versions[0][0] + 1 if versions else 0}"
    folder = _folder_of(artifact.name) + version
    if staged := artifact._staged:
        link.save(staged.name, folder)
        staged.cleanup()
    for name, file in artifact._links.items():
        link.save(file, f"{folder}/{name}")
    link.log({folder: artifact._values}, link.run.step)
    artifact.aliases = [aliases] if isinstance(aliases, str) else list(aliases)
    facts = {key: getattr(artifact, key) for key in ("type", "description", "metadata", "aliases")}
    facts["references"] = artifact._references
    link.save(api_keys.hidden(as_json(facts)).encode(), f"{folder}.json")
    artifact.name, artifact.version = f"{artifact.name}:{version}", version
    artifact._home = link.store, link.id, folder


def find(link: Link, address: str) -> Artifact | Nothing:
    """`address` is [[ENTITY/]PROJECT/]NAME[:VERSION or ALIAS]."""
    if link.disabled:
        return Nothing()
    path, _, wanted = address.partition(":")
    *_, project, name = link.project, *path.split("/")
    opened = runstore.open(link.store)
    for number, run_id in link.sql(_VERSIONS, project, _folder_of(name)):
        folder = f"{_folder_of(name)}v{number}"
        with tempfile.TemporaryDirectory(prefix="runstore-") as scratch:
            opened.run(run_id).export_file(f"{folder}.json", file := Path(scratch, "facts"))
            facts = json.loads(file.read_bytes())
        if wanted in ("", "latest", f"v{number}", *facts["aliases"]):
            found = Artifact(
                f"{name}:v{number}", *map(facts.get, ("type", "description", "metadata"))
            )
            found.version, found.aliases = f"v{number}", facts["aliases"]
            found._home = link.store, run_id, folder
            return found
    raise NotFoundError(f"no run of project {project!r} in {link.store} has logged {address!r}")


def _folder_of(name: str) -> str:
    return f"artifacts/{as_name(name)}/"
