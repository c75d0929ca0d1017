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
from runstore.compat.names import as_name, digest
from runstore.compat.unsupported import ignoring, missing_member, refuse, warn_once
from runstore.compat.wandb import current
from runstore.errors import NoFileError, NotFoundError, StateError
from runstore.values import fingerprints, output_files

# $3 is the open run, which a correction may have moved out of its script's project.
_VERSIONS = r"""
    select regexp_extract(path, 'v(\d+)\.json$', 1)::int as version, run_id
    from files join runs using (run_id)
    where (project = $1 or run_id = $3) and starts_with(path, $2)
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
        incremental: bool = False,
        *rest: Any,
        **ignored: Any,
    ) -> None:
        if incremental:
            refuse("wandb.Artifact(incremental=True)", "Add all files to each version")
        self.name, self.type, self.description = name, type, description
        self.metadata = dict(metadata or {})
        self.aliases: list[str] = []
        self.version: str | None = None
        self._staged: tempfile.TemporaryDirectory[str] | None = None
        self._links: dict[str, Path] = {}  # files that the script has promised not to change
        self._references: dict[str, str] = {}
        self._values: dict[str, Any] = {}
        self._home: tuple[Path, str, str] | None = None  # store, run id and folder, once logged
        self._stored: dict[str, Any] = {}  # the description that the store has

    def add_file(
        self,
        local_path: str | os.PathLike[str],
        name: str | None = None,
        is_tmp: bool = False,
        skip_cache: bool = False,
        policy: str | None = "mutable",
        overwrite: bool = False,
    ) -> None:
        """Add a copy of a file, or with policy="immutable" only its path."""
        import shutil

        self._check_draft()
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
        """Add every file in a folder."""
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
        self._check_draft()
        with self._stage(name).open(mode, encoding=encoding) as file:
            yield file

    def add_reference(self, uri: str, name: str | None = None, *rest: Any, **ignored: Any) -> None:
        """Add an address. What it names is not stored."""
        self._check_draft()
        self._references[name or uri.rpartition("/")[2]] = uri

    def add(self, obj: Any, name: str, overwrite: bool = False) -> None:
        """Add a table or an image, which is logged as the value `artifacts/NAME/vN/name`."""
        self._check_draft()
        self._values[name] = obj

    def __setitem__(self, name: str, obj: Any) -> None:
        self.add(obj, name)

    def is_draft(self) -> bool:
        """Whether it is yet to be logged."""
        return self._home is None

    def save(self, *arguments: Any, **keywords: Any) -> None:
        """Log it, or store what has changed in its aliases, description or metadata."""
        run = current.needed("Artifact.save()") if self.is_draft() else current.get()
        if run:
            run.log_artifact(self)
        else:
            _update(None, self)

    def link(self, target_path: str, aliases: Iterable[str] | None = None) -> Self:
        """Store it, unless it is logged already. There is no registry to link it to."""
        ignoring("wandb.Artifact.link", target_path=target_path)
        if self.is_draft():
            self.save()
        return self

    def wait(self, timeout: float | None = None) -> Self:
        """Return at once, since logging has stored it already."""
        return self

    def download(
        self,
        root: str | os.PathLike[str] | None = None,
        allow_missing_references: bool = False,
        skip_cache: bool | None = None,
        path_prefix: str | os.PathLike[str] | None = None,
        multipart: bool | None = None,
    ) -> str:
        """Write out its files, by default into ./artifacts, and return the folder."""
        if self._home is None:
            raise StateError(f"artifact {self.name!r} is not logged yet")
        prefix = os.fspath(path_prefix or "")
        # A reference may be to a folder, of which the prefix names a part.
        absent = [x for x in self._references if x.startswith(prefix) or prefix.startswith(x)]
        if absent and not allow_missing_references:
            address = self._references[absent[0]]
            refuse(f"Downloading the references of {self.name!r}", f"Read {address} directly")
        store, run_id, folder = self._home
        run, target = runstore.open(store).run(run_id), Path(root or f"artifacts/{self.name}")
        try:
            target.mkdir(parents=True, exist_ok=True)
        except OSError:  # some disks allow no colon in a name
            target = Path(root or f"artifacts/{self.name.replace(':', '-')}")
            target.mkdir(parents=True, exist_ok=True)
        own = [name for name in run.files() if name.startswith(f"{folder}/{prefix}")]
        places = {name: as_name(name.removeprefix(folder)) for name in own}
        output_files.check_distinct(target.absolute(), places.values())
        for name, place in places.items():
            (target / place).parent.mkdir(parents=True, exist_ok=True)
            run.export_file(name, target / place)
        return os.path.abspath(target)

    def __getattr__(self, name: str) -> Any:
        return missing_member("wandb.Artifact", name, r"[a-z]\w*")

    def _check_draft(self) -> None:
        if not self.is_draft():
            raise StateError(f"artifact {self.name!r} is logged already: add to a new Artifact")

    def _facts(self) -> dict[str, Any]:
        """What `artifacts/NAME/vN.json` holds."""
        facts = {key: getattr(self, key) for key in ("type", "description", "metadata", "aliases")}
        return dict(json.loads(as_json(facts | {"references": self._references})))

    def _note_logged(self, store: Path, run_id: str, folder: str) -> None:
        self._home, self.version = (store, run_id, folder), folder.rpartition("/")[2]
        self.name, self._stored = f"{self.name}:{self.version}", self._facts()
        self.id = self.digest = digest(f"{run_id}/{folder}")  # scripts name their caches by them

    def _stage(self, name: str) -> Path:
        self._staged = self._staged or tempfile.TemporaryDirectory(prefix="runstore-")
        (path := Path(self._staged.name, as_name(name))).parent.mkdir(parents=True, exist_ok=True)
        return path


def store(link: Link, artifact: Artifact, aliases: Iterable[str]) -> None:
    """Log the artifact as the next version. One that is logged already only gains the aliases."""
    if link.disabled:
        return
    given = [aliases] if isinstance(aliases, str) else aliases
    artifact.aliases = list(dict.fromkeys([*artifact.aliases, *given]))
    if not artifact.is_draft():
        _update(link, artifact)
        return
    versions = link.sql(_VERSIONS, link.project, _folder_of(artifact.name), link.id)
    version = f"v{versions[0][0] + 1 if versions else 0}"
    folder = _folder_of(artifact.name) + version
    if staged := artifact._staged:
        link.save(staged.name, folder)
        staged.cleanup()
    for name, file in artifact._links.items():
        link.save(file, f"{folder}/{name}")
    link.log({folder: artifact._values}, link.run.step)
    _describe(link, artifact, folder)
    artifact._note_logged(link.store, link.id, folder)


def find(link: Link, address: str) -> Artifact:
    """Look up the artifact at [[ENTITY/]PROJECT/]NAME[:VERSION or ALIAS]."""
    path, _, wanted = address.partition(":")
    *_, project, name = link.project, *path.split("/")
    opened = runstore.open(link.store)
    own = link.id if project == link.project else None
    for number, run_id in link.sql(_VERSIONS, project, _folder_of(name), own):
        folder = f"{_folder_of(name)}v{number}"
        with tempfile.TemporaryDirectory(prefix="runstore-") as scratch:
            opened.run(run_id).export_file(f"{folder}.json", file := Path(scratch, "facts"))
            facts = json.loads(file.read_bytes())
        if wanted in ("", "latest", f"v{number}", *facts["aliases"]):
            artifact = Artifact(name, *map(facts.get, ("type", "description", "metadata")))
            artifact.aliases, artifact._references = facts["aliases"], facts["references"]
            artifact._note_logged(link.store, run_id, folder)
            return artifact
    raise NotFoundError(f"no run of project {project!r} in {link.store} has logged {address!r}")


def use(link: Link, artifact: Artifact) -> None:
    """Record a logged artifact as an input of the run, under its name without the version."""
    if artifact._home:
        name = artifact.name.rpartition(":")[0]
        saved: Any = fingerprints.Artifact(*artifact._home, name, artifact._references)
        link.run.use(saved)


def _update(link: Link | None, artifact: Artifact) -> None:
    """Store a logged artifact's description again, which only the run that has it can do."""
    if not artifact._home or (facts := artifact._facts()) == artifact._stored:
        return
    store, run_id, folder = artifact._home
    own = link if link and (link.store, link.id) == (store, run_id) else None
    # An alias decides which version a later script loads: the newest one that has it.
    for alias in sorted((set(facts["aliases"]) ^ set(artifact._stored["aliases"])) - {"latest"}):
        if not own or _is_taken_by_a_newer_version(own, artifact, alias):
            advice = "Log the files as a new version with that alias"
            refuse(f"Changing the alias {alias!r} of {artifact.name!r}", advice)
    if own:
        _describe(own, artifact, folder)
        artifact._stored = facts
    else:
        warn_once(f"the change to {artifact.name!r} is not stored: only its own run can make one")


def _is_taken_by_a_newer_version(link: Link, artifact: Artifact, alias: str) -> bool:
    name, _, number = artifact.name.rpartition(":v")
    try:
        holder = find(link, f"{name}:{alias}")
    except NotFoundError:
        return False
    return int(holder.name.rpartition(":v")[2]) > int(number)


def _describe(link: Link, artifact: Artifact, folder: str) -> None:
    link.save(api_keys.hidden(as_json(artifact._facts())).encode(), f"{folder}.json")


def _folder_of(name: str) -> str:
    return f"artifacts/{as_name(name)}/"
