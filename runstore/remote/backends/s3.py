"""The backend for S3 and compatible servers. Credentials and the server are boto3's to find."""

import base64
import hashlib
import math
import re
import time as clock
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

from runstore.errors import StorageError, needs_extra
from runstore.remote.backends.backend import Fetched, Listed, UnreachableError
from runstore.storage import layout, workers

with needs_extra("s3", "object storage"):
    import boto3
    from botocore import exceptions
    from botocore.config import Config

PART_BYTES = 16 << 20  # a file of more than two goes as a multipart upload
RETRY_DELAYS = (0.2, 1.0, 3.0)  # seconds

_CONFIG = Config(
    connect_timeout=5,
    read_timeout=30,
    max_pool_connections=64,
    # Its retries draw from the script's `random`, and do not cover reading a body.
    retries={"total_max_attempts": 1},
    # Content-MD5 is the checksum that every such server takes.
    request_checksum_calculation="when_required",
)
_MISSING = ("NoSuchKey", "404")
_NO_UPLOAD = ("NoSuchUpload",)
_TRANSIENT = ("BadDigest", "ConditionalRequestConflict", "RequestTimeout", "SlowDown")
_TRANSIT = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.FlexibleChecksumError,
)

_Answer = TypeVar("_Answer")


class S3:
    """The `Backend` of a store in a bucket. It retries what may be a passing failure."""

    def __init__(self, url: str) -> None:
        self.name = url
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = prefix and f"{prefix}/"
        try:
            self._client = boto3.session.Session().client("s3", config=_CONFIG)
        except (exceptions.BotoCoreError, ValueError) as error:
            reason = f"the AWS settings are invalid ({type(error).__name__})"
            raise UnreachableError(f"cannot reach {url}: {reason}") from None
        self.server: str = urlsplit(self._client.meta.endpoint_url).netloc.rpartition("@")[2]

    def list(self, folder: str, enough: float = math.inf) -> dict[str, Listed]:
        """List the objects under a folder, page by page."""
        prefix, files = f"{self._prefix}{folder}/", {}
        where = {"Bucket": self._bucket, "Prefix": prefix}
        while True:
            page = self._ask("list", folder, lambda: self._client.list_objects_v2(**where))
            assert page is not None
            for entry in page.get("Contents", ()):
                time = entry["LastModified"].timestamp()
                listed = Listed(time, f"{entry['ETag']}/{time}", entry["Size"])
                files[entry["Key"].removeprefix(prefix)] = listed
            if not page.get("IsTruncated") or len(files) >= enough:
                return files
            where["ContinuationToken"] = page["NextContinuationToken"]

    def has(self, key: str) -> bool:
        """Whether there is such an object."""
        return self._call("read", "head_object", key, _MISSING) is not None

    def get(self, key: str) -> Fetched | None:
        """Download an object."""

        def fetch() -> Fetched:
            answer = self._client.get_object(Bucket=self._bucket, Key=self._prefix + key)
            return Fetched(answer["Body"].read(), _time_of(answer))

        return self._ask("read", key, fetch, _MISSING)

    def put(self, key: str, data: bytes) -> None:
        """Upload an object, in pieces if it is large."""
        if len(data) <= 2 * PART_BYTES:
            self._call("write", "put_object", key, **_body(data))
            return
        upload = {"UploadId": self._call("write", "create_multipart_upload", key)["UploadId"]}
        parts = [{"PartNumber": n + 1} for n in range(math.ceil(len(data) / PART_BYTES))]

        def send(part: dict[str, int]) -> None:
            end = part["PartNumber"] * PART_BYTES
            body = _body(data[end - PART_BYTES : end])
            part["ETag"] = self._call("write", "upload_part", key, **upload, **part, **body)["ETag"]

        try:
            workers.each(send, parts)
            whole = {"MultipartUpload": {"Parts": parts}}
            self._call("write", "complete_multipart_upload", key, **upload, **whole)
        except BaseException:
            with suppress(StorageError):
                self._call("write", "abort_multipart_upload", key, **upload)
            raise

    def create(self, key: str, data: bytes, time: float | None = None) -> bool:
        """Upload an object only if the key is free. `time` goes into its metadata."""
        options = {**_body(data), "IfNoneMatch": "*", "Metadata": _metadata(time)}
        taken = ("PreconditionFailed",)
        return self._call("write", "put_object", key, taken, **options) is not None

    def touch(self, key: str, time: float) -> None:
        """Set the time in an object's metadata, by copying it onto itself."""
        itself = {"Bucket": self._bucket, "Key": self._prefix + key}
        options = {"CopySource": itself, "MetadataDirective": "REPLACE"}
        # Some servers call a source that is gone an invalid argument.
        gone = (*_MISSING, "InvalidArgument")
        self._call("write", "copy_object", key, gone, Metadata=_metadata(time), **options)

    def delete(self, key: str) -> None:
        """Remove an object."""
        self._call("remove", "delete_object", key, _MISSING)

    def abort_uploads(self, before: float, dry_run: bool) -> Sequence[int]:
        """Abort the store's multipart uploads that have had no new piece since a time."""
        sizes = []
        for folder in (layout.BLOBS, layout.RUNS):  # there may be others' files beside the store's
            prefix = f"{self._prefix}{folder}/"
            for upload in self._all("list_multipart_uploads", "Uploads", folder, Prefix=prefix):
                key, its = (
                    upload["Key"].removeprefix(self._prefix),
                    {"UploadId": upload["UploadId"]},
                )
                pieces = self._all("list_parts", "Parts", key, Key=upload["Key"], **its)
                times = filter(
                    None, [upload.get("Initiated"), *(p["LastModified"] for p in pieces)]
                )
                if max((time.timestamp() for time in times), default=math.inf) < before:
                    if not dry_run:
                        self._call("remove", "abort_multipart_upload", key, _NO_UPLOAD, **its)
                    sizes.append(sum(piece["Size"] for piece in pieces))
        return sizes

    def _all(self, method: str, field: str, key: str, **options: str) -> Sequence[Any]:
        """Return the entries on all pages of a listing that is about uploads."""

        def request() -> Sequence[Any]:
            pages = self._client.get_paginator(method).paginate(Bucket=self._bucket, **options)
            return [entry for page in pages for entry in page.get(field, ())]

        return self._ask("list the uploads of", key, request, _NO_UPLOAD) or ()

    def _call(
        self, verb: str, method: str, key: str, expected: tuple[str, ...] = (), /, **options: Any
    ) -> Any:
        call = getattr(self._client, method)
        request = partial(call, Bucket=self._bucket, Key=self._prefix + key, **options)
        return self._ask(verb, key, request, expected)

    def _ask(
        self, verb: str, key: str, request: Callable[[], _Answer], expected: tuple[str, ...] = ()
    ) -> _Answer | None:
        """Make a request, with retries. Returns None if the answer is an `expected` error.

        Only an error's name is passed on: its text may quote a key, a token or a signed header.
        """
        for delay in (*RETRY_DELAYS, None):
            try:
                return request()
            except exceptions.ClientError as error:
                code = re.sub(r"\W", "", str(error.response.get("Error", {}).get("Code")))[:50]
                status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
                # A server that is busy or failing has said nothing of the key, whatever its code.
                is_busy = status in (408, 429) or (status >= 500 and status != 501)
                if code in expected and not is_busy:
                    return None
                reason = f"{self.server} answers {code}"
                if status == 403:
                    reason += ": check the AWS credentials, and what they may do in the bucket"
                is_transient = is_busy or code in _TRANSIENT
            except exceptions.NoCredentialsError:
                reason, is_transient = "no AWS credentials were found", False
            except exceptions.BotoCoreError as error:
                is_transient = isinstance(error, _TRANSIT)
                what = "does not answer" if is_transient else "cannot be asked"
                reason = f"{self.server} {what} ({type(error).__name__})"
            if delay is None or not is_transient:
                break
            clock.sleep(delay)
        raise UnreachableError(f"cannot {verb} {self.name}/{key}: {reason}")


def _body(data: bytes) -> dict[str, Any]:
    checksum = hashlib.md5(data, usedforsecurity=False).digest()
    return {"Body": data, "ContentMD5": base64.b64encode(checksum).decode()}


def _metadata(time: float | None) -> dict[str, str]:
    return {} if time is None else {"mtime": f"{time:.3f}"}  # as rclone has it


def _time_of(answer: dict[str, Any]) -> float:
    metadata = {name.lower(): value for name, value in answer.get("Metadata", {}).items()}
    if re.fullmatch(r"[0-9]{1,10}(\.[0-9]+)?", given := metadata.get("mtime", "")):
        return float(given)
    return float(answer["LastModified"].timestamp())
