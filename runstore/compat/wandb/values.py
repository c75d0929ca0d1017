"""wandb's value types. Each takes its data as it is when it is made."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import import_module
from typing import Any

import runstore
from runstore.compat import api_keys
from runstore.compat.entries import Media, as_json
from runstore.compat.unsupported import ignoring, missing_member
from runstore.errors import InvalidError
from runstore.values.config.plain import plain_config

_OTHERS = r"\w+_json|get_index|resolve_ref|to_data_array|type_mapping"


class _Value(Media):
    """A wandb value type, which answers for the members that it lacks."""

    def __getattr__(self, name: str) -> Any:
        ours = next(kind for kind in type(self).__mro__ if kind.__module__ == __name__)
        return missing_member(f"wandb.{ours.__name__}", name, _OTHERS)


class _Single(_Value):
    """A type that is logged as one value."""

    _value: Any

    def entries(self, key: str) -> dict[str, Any]:
        """Return its one value."""
        return {key: self._value}


class Image(_Value):
    """An image from a file, PIL, Matplotlib, NumPy or torch.

    Floats from 0 to 1 or from -1 to 1 are scaled, and so is anything that does not fit 0 to 255.
    Masks are logged as `KEY/masks/NAME`, and boxes as text under `KEY/boxes`.
    """

    MAX_ITEMS, MAX_DIMENSION = 108, 65_500  # W&B's limits, which scripts read and set

    def __init__(
        self,
        data_or_path: Any,
        mode: str | None = None,
        caption: Any = None,
        grouping: int | None = None,
        classes: Any = None,
        boxes: Mapping[str, Any] | None = None,
        masks: Mapping[str, Any] | None = None,
        file_type: str | None = None,
        normalize: bool = True,
    ) -> None:
        from runstore.compat import media

        data = data_or_path.image if isinstance(data_or_path, Image) else data_or_path
        picture = media.picture_of(data, hasattr(data, "detach"), None if normalize else (0, 255))
        self.image: Any = picture.convert(mode) if mode else picture
        self._caption = None if caption is None else str(caption)
        self._beside: dict[str, Any] = {"boxes": as_json(boxes)} if boxes else {}
        for name, mask in (masks or {}).items():
            if "mask_data" in mask:
                labels = runstore.Image(media.as_array(mask["mask_data"]).squeeze(), mask=True)
            else:
                labels = runstore.Image(media.picture_of(mask["path"], False))
            self._beside[f"masks/{name}"] = labels
            if names := mask.get("class_labels"):
                self._beside[f"masks/{name}/labels"] = as_json(names)

    def entries(self, key: str) -> dict[str, Any]:
        """Return the image, its masks and its boxes."""
        beside = {f"{key}/{name}": value for name, value in self._beside.items()}
        return {key: runstore.Image(self.image, self._caption), **beside}

    @staticmethod
    def entries_of_list(key: str, items: Sequence[Any]) -> dict[str, Any] | None:
        """Plain images become one grid."""
        if not all(isinstance(item, Image) and not item._beside for item in items):
            return None
        captions = [item._caption or "" for item in items]
        pictures = [item.image for item in items]
        return {key: runstore.Image(pictures, captions if any(captions) else None)}


class Histogram(_Single):
    """A histogram from values, or from what `np.histogram` returns."""

    MAX_LENGTH = 512

    def __init__(self, sequence: Any = None, np_histogram: Any = None, num_bins: int = 64) -> None:
        from runstore.compat import media

        if np_histogram is None:
            self._value = runstore.Histogram(media.as_array(sequence), num_bins)
            self.histogram, self.bins = self._value.counts, self._value.edges
        else:
            self._value = media.histogram_of(*np_histogram)
            self.histogram, self.bins = (media.as_array(part).tolist() for part in np_histogram)


class Video(_Single):
    """A video from a TCHW or NTCHW array, or a file. A file that is no GIF is stored as it is."""

    def __init__(
        self,
        data_or_path: Any,
        caption: str | None = None,
        fps: float | None = None,
        format: str | None = None,
        audio: Any = None,
    ) -> None:
        from runstore.compat import media

        ignoring("wandb.Video", audio=audio)
        if media.is_path(data_or_path) or hasattr(data_or_path, "read"):
            self._value = media.video_of(data_or_path, format, caption)
            return
        clips = media.as_array(data_or_path)
        if clips.ndim not in (4, 5):
            raise InvalidError(f"a video is a TCHW or NTCHW array, not one of shape {clips.shape}")
        self._value = media.animation_of(clips.reshape(-1, *clips.shape[-4:]), fps or 4, caption)


class Audio(_Single):
    """Audio from samples, or a file, which is stored as it is."""

    def __init__(
        self, data_or_path: Any, sample_rate: int | None = None, caption: str | None = None
    ) -> None:
        from runstore.compat import media

        if media.is_path(data_or_path):
            self._value = media.file_of(data_or_path)
        elif sample_rate is None:
            raise InvalidError("wandb.Audio needs sample_rate with samples")
        else:
            self._value = media.sound_of(data_or_path, sample_rate, caption)


class Object3D(_Value):
    """Points with colours or categories, a scene of them, or a file, which is stored as it is."""

    def __init__(self, data_or_path: Any, caption: str | None = None, **options: Any) -> None:
        from runstore.compat import media

        self._beside: dict[str, Any] = {}
        if media.is_path(data_or_path) or hasattr(data_or_path, "read"):
            self._value: Any = media.file_of(data_or_path, options.get("file_type"))
            return
        if isinstance(data := data_or_path, Mapping):
            parts = (name for name in ("boxes", "vectors") if len(data.get(name, ())))
            self._beside = {name: as_json(list(data[name])) for name in parts}
            data = data.get("points", ())
        points = media.as_array(data) if len(data) else media.as_array([]).reshape(0, 3)
        if points.ndim != 2 or points.shape[1] not in (3, 4, 6):
            raise InvalidError(f"points are N x 3, N x 4 or N x 6, not {points.shape}")
        if points.shape[1] == 4:
            self._beside["categories"] = runstore.Arrays(points[:, 3].copy())
        colors = media.colors_of(points[:, 3:]) if points.shape[1] == 6 else None
        self._value = runstore.PointCloud(points[:, :3], colors, caption)

    @classmethod
    def from_numpy(cls, data: Any) -> "Object3D":
        """Make one of an array of points."""
        return cls(data)

    @classmethod
    def from_file(cls, data_or_path: Any, file_type: str | None = None) -> "Object3D":
        return cls(data_or_path, file_type=file_type)

    @classmethod
    def from_point_cloud(
        cls, points: Any, boxes: Any, vectors: Any = None, point_cloud_type: str = "lidar/beta"
    ) -> "Object3D":
        return cls(
            {"points": points, "boxes": boxes, "vectors": () if vectors is None else vectors}
        )

    def entries(self, key: str) -> dict[str, Any]:
        """Return the points, and what goes with them."""
        return {key: self._value} | {f"{key}/{name}": x for name, x in self._beside.items()}


class Html(_Single):
    """HTML, which is logged as text."""

    def __init__(self, data: Any, inject: bool = True, data_is_not_path: bool = False) -> None:
        from runstore.compat import media

        is_file = not data_is_not_path and str(data).endswith(".html") and os.path.isfile(data)
        if is_file or not isinstance(data, str):
            data = media.content_of(data).decode(errors="replace")
        self.html = self._value = data


class Plotly(_Single):
    """A Plotly figure is logged as its JSON, and Matplotlib's as an image."""

    def __init__(self, val: Any) -> None:
        self._value = val


class Table(_Value):
    """Rows. An image or the like in a cell is logged as `KEY/COLUMN/ROW`, which the cell names."""

    MAX_ROWS, MAX_ARTIFACT_ROWS = 10_000, 200_000

    def __init__(
        self,
        columns: Iterable[Any] | None = None,
        data: Any = None,
        rows: Any = None,
        dataframe: Any = None,
        *rest: Any,
        **ignored: Any,
    ) -> None:
        data = next((given for given in (dataframe, data, rows) if given is not None), ())
        if hasattr(data, "itertuples"):
            columns, data = data.columns, data.itertuples(index=False, name=None)
        self.columns = ["Input", "Output", "Expected"] if columns is None else list(columns)
        self.data: list[list[Any]] = []
        for row in data:
            self.add_data(*row)

    def add_data(self, *data: Any) -> None:
        if len(data) != len(self.columns):
            raise InvalidError(f"the table has {len(self.columns)} columns, not {len(data)}")
        self.data.append(list(data))

    add_row = add_data

    def add_column(self, name: Any, data: Iterable[Any], optional: bool = False) -> None:
        """Add a column with a cell for each row."""
        cells = list(data)
        rows = self.data if self.columns else [[] for _ in cells]
        if len(cells) != len(rows):
            raise InvalidError(f"the table has {len(rows)} rows, not {len(cells)}")
        self.data = [[*row, cell] for row, cell in zip(rows, cells, strict=True)]
        self.columns.append(name)

    def get_column(self, name: Any, convert_to: str | None = None) -> Any:
        """Return a column as a list, or with `convert_to` as an array."""
        from runstore.compat import media

        cells = [row[self.columns.index(name)] for row in self.data]
        return media.as_array(cells) if convert_to else cells

    def get_dataframe(self) -> Any:
        return import_module("pandas").DataFrame(self.data, columns=self.columns)

    def iterrows(self) -> Iterator[tuple[int, list[Any]]]:
        return enumerate(self.data)

    def entries(self, key: str) -> dict[str, Any]:
        """Return the table, and the media in its cells."""
        beside: dict[str, Any] = {}

        def cell(value: Any, own_key: str) -> Any:
            inside = value if isinstance(value, list | tuple) else [value]
            if any(isinstance(item, Media) for item in inside):
                beside[own_key] = value
                return own_key
            if isinstance(value, float | int) or hasattr(value, "tolist"):
                return value
            return api_keys.hidden(plain_config({"cell": value})["cell"])

        names = [str(name) for name in self.columns]
        names = [f"{x} ({n})" if x in names[:n] else x for n, x in enumerate(names)]
        rows = [
            [cell(value, f"{key}/{name}/{number}") for name, value in zip(names, row, strict=True)]
            for number, row in enumerate(self.data)
        ]
        return {key: runstore.Table(rows, names), **beside}
