"""Files that a run stores: those that it is given, and those in its own folder."""

from contextlib import suppress
from pathlib import Path, PurePath

from runstore.errors import InvalidError, UnsupportedError, storage_errors, type_name
from runstore.record.attempt.recorder import Recorder
from runstore.storage import fs, layout
from runstore.values import files


class Workspace:
    """Stores a run's files, and looks after the folder that `Run.path` gives out."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._folder = recorder.workspace
        self._used = False

    def save(self, paths: dict[str, Path], only_changed: bool = False) -> None:
        """Store files under their names. With `only_changed`, skip those that are stored as is."""
        recorder = self._recorder
        recorder.check_open()
        run = recorder.read() if only_changed else None
        known = {name: file.blobs for name, (_, file) in run.metadata.files.items()} if run else {}
        blob_writer = recorder.blob_writer("values")
        try:
            for name, file in paths.items():
                if (event := files.store(name, file, blob_writer)).blobs != known.get(name):
                    recorder.write_control(event)
        finally:
            recorder.release(blob_writer)

    def path(self, name: object) -> Path:
        """Return a path in the run's own folder, and make the folders above it."""
        self._recorder.check_open()
        if not isinstance(name, str | PurePath):
            raise UnsupportedError(f"a path is text or a Path, not {type_name(name)}")
        if self._folder is None:  # a disabled run's, which is thrown away
            import tempfile

            self._folder = Path(tempfile.mkdtemp(prefix="runstore-"))
        text = name if isinstance(name, str) else name.as_posix()
        try:
            path = self._folder if text in ("", ".") else layout.inside(self._folder, text)
        except InvalidError:
            raise InvalidError(f"{text!r} is not a path inside the run's folder") from None
        with storage_errors(f"create {path}"):
            fs.make_folder(path if path == self._folder or text.endswith("/") else path.parent)
        self._used = True
        return path

    def after_fork(self) -> None:
        """Leave the folder to the parent."""
        self._folder = None

    def finish(self) -> None:
        """Store what is in the folder. Rank 0 also stores what a killed attempt has left."""
        request, folder = self._recorder.request, self._folder
        if folder and self._recorder.disabled:
            with suppress(OSError):
                fs.remove_tree(folder)
        elif folder and (self._used or not (request.rank or request.attached)):
            with storage_errors(f"store the files in {folder}"):
                if folder.is_dir():
                    self.save(files.under(folder), only_changed=True)
        self._folder = None
