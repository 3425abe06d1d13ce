"""Signed buckets behind fsspec: `<model hash>/<environment>/<bucket id>.signed`. Any call here may hang."""

from __future__ import annotations

import contextlib
import errno
import functools
import json
import logging
import os
import re
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any, TypeVar

from ..buckets.header import Header, Key, install_of
from ..util.amounts import size_words
from ..util.digest import digest, is_digest
from . import bucket_file, signing
from .bucket_file import UnreadableBucket
from .config import RemoteConfig

_SUFFIX = ".signed"
_ENVIRONMENT = f"environment{_SUFFIX}"
_LARGEST_ENVIRONMENT = 2**16
_AT_ONCE = 16
_COMPARED_ENVIRONMENTS = 64
# At the debug level, which ComfyUI's --verbose sets for all, these print requests with their credentials.
_TALKATIVE = ("botocore", "aiobotocore", "s3fs", "gcsfs", "google.auth", "fsspec")
_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}

T = TypeVar("T")


class Remote:
    def __init__(self, config: RemoteConfig) -> None:
        self.config = config

    def check(self) -> None:
        system, root = self._opened
        if not self._listed("") and "gs" in system.protocol:  # gcsfs does not say which part of a path is missing
            system.ls(root.partition("/")[0])

    def versions(self, install: Key) -> dict[str, str]:
        """By bucket id, a text that changes when the object does."""
        infos = {name.removesuffix(_SUFFIX): info for name, info in self._listed(_folder(install)).items()}
        marks = ("size", "ETag", "generation", "mtime")
        return {id: str([info.get(mark) for mark in marks]) for id, info in infos.items() if is_digest(id)}

    def download(
        self, install: Key, ids: Sequence[str]
    ) -> Iterator[tuple[str, bucket_file.Content | UnreadableBucket]]:
        names = [f"{_folder(install)}/{id}{_SUFFIX}" for id in ids]
        for id, name, data in zip(ids, names, self._read(names, bucket_file.LARGEST_BYTES), strict=True):
            if data is None:
                continue
            try:
                if len(data) > bucket_file.LARGEST_BYTES:
                    raise UnreadableBucket(f"is larger than {size_words(bucket_file.LARGEST_BYTES)}")
                content = signing.verified(self.config.signing_key, name, data)
                yield id, bucket_file.decode(content, install["model"], id)
            except UnreadableBucket as error:
                yield id, type(error)(str(error))

    def environments(self, model: str) -> list[Key]:
        """Some of those for which the remote has this model."""
        folders = list(filter(is_digest, self._listed(model)))[:_COMPARED_ENVIRONMENTS]
        names, found = [f"{model}/{folder}/{_ENVIRONMENT}" for folder in folders], []
        for name, data in zip(names, self._read(names, _LARGEST_ENVIRONMENT), strict=True):
            with contextlib.suppress(UnreadableBucket):
                found.append(json.loads(signing.verified(self.config.signing_key, name, data or b"")))
        return found

    def upload(self, header: Header, data: bytes) -> None:
        install = install_of(header.key)
        self._write(f"{_folder(install)}/{_ENVIRONMENT}", json.dumps(install).encode())
        self._write(f"{_folder(install)}/{header.id}{_SUFFIX}", data)

    def failure(self, error: BaseException) -> str:
        """In this module's own words. A library's message may hold an address with its password."""
        if isinstance(error, ImportError):
            package = _PACKAGES.get(self.config.url.partition("://")[0], "fsspec's package for its protocol")
            cause = f"cannot be used until you install {package}"
        elif isinstance(error, (TimeoutError, futures.TimeoutError)):
            cause = "does not answer in time"
        elif isinstance(error, FileNotFoundError):
            cause = "does not exist"
        elif isinstance(error, PermissionError) or _status(error) in (401, 403):
            cause = "denies access; check the credentials"
        elif isinstance(error, ValueError) and "Protocol not known" in str(error):
            cause = "has a protocol that fsspec does not know"
        else:
            code = getattr(error, "errno", None)
            cause = f"failed ({os.strerror(code) if code in errno.errorcode and code else type(error).__name__})"
        return f"The remote {self.config.shown_url} {cause}."

    @functools.cached_property
    def _opened(self) -> tuple[Any, str]:
        import fsspec

        for logger in map(logging.getLogger, _TALKATIVE):
            if logger.level == logging.NOTSET:
                logger.setLevel(logging.WARNING)
        options = {**self.config.options, "use_listings_cache": False, "skip_instance_cache": True}
        system, root = fsspec.core.url_to_fs(self.config.url, **options)
        return system, root.rstrip("/")

    def _listed(self, folder: str) -> dict[str, Any]:
        system, root = self._opened
        try:
            infos = system.ls(f"{root}/{folder}", detail=True)
        except FileNotFoundError as error:
            # An object store has no empty folders. A share that is not mounted lacks the root itself.
            if re.search("bucket does not exist", str(error)) or not (system.async_impl or system.exists(root)):
                raise
            return {}
        return {info["name"].rstrip("/").rpartition("/")[2]: info for info in infos}

    def _read(self, names: Sequence[str], limit: int) -> Iterator[bytes | None]:
        """At most one byte more than `limit` of each. None for one that has gone since it was listed."""
        system, root = self._opened
        for start in range(0, len(names), _AT_ONCE):
            paths = [f"{root}/{name}" for name in names[start : start + _AT_ONCE]]
            for data in system.cat_ranges(paths, 0, limit + 1, on_error="return"):
                if isinstance(data, FileNotFoundError):
                    yield None
                elif isinstance(data, Exception) and _status(data) != 416:
                    raise data
                else:
                    yield data if isinstance(data, bytes) else b""  # S3 has no range of an empty object

    def _write(self, name: str, content: bytes) -> None:
        system, root = self._opened
        path, data = f"{root}/{name}", signing.sign(self.config.signing_key, name, content)
        if system.async_impl:  # an object store, where an object appears whole
            system.pipe_file(path, data)
            return
        self.check()
        folder = path.rpartition("/")[0]
        system.makedirs(folder, exist_ok=True)
        temporary = f"{folder}/{secrets.token_hex(6)}.tmp"
        try:
            system.pipe_file(temporary, data)
            # On Windows fsspec's move would copy over a file that is there, and a reader could meet half of it.
            (os.replace if "file" in system.protocol else system.mv)(temporary, path)
        finally:
            with contextlib.suppress(OSError):
                system.rm_file(temporary)


def in_thread(work: Callable[[], T]) -> futures.Future[T]:
    """Not an executor, whose threads would keep the process from ending while a remote hangs."""
    future: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="Shape Cache remote", daemon=True).start()
    return future


def _status(error: BaseException) -> Any:
    """The HTTP status behind an object store's error. Its text also has the path, so no word in it proves anything."""
    if isinstance(error, OSError) and str(error).startswith("Forbidden: "):  # gcsfs
        return 403
    response = getattr(error.__cause__, "response", None)  # s3fs
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(error, "code", None)


def _folder(install: Key) -> str:
    return f"{install['model']}/{digest(install)}"
