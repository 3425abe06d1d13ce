"""The store in a folder: `<model hash>/<bucket id>.safetensors`, and a count of runs beside them."""

from __future__ import annotations

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

from ..bucket import Header
from ..files import write_atomically
from . import bucket_file
from .interface import Blobs, DamagedBucket, Listing, UnreadableBucket

_SUFFIX = ".safetensors"


def store_folder(host_default: str | os.PathLike[str] | None = None) -> Path:
    """`SHAPE_CACHE_DIR`, else the host's own folder, else the platform's cache folder."""
    if chosen := os.environ.get("SHAPE_CACHE_DIR") or host_default:
        return Path(chosen)
    import platformdirs  # only here, so that a clone in ComfyUI needs nothing installed

    return Path(platformdirs.user_cache_dir("shape-cache", appauthor=False))


@dataclass
class _Seen:
    stamp: tuple[int, ...]
    content: Header | UnreadableBucket


class LocalStore:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self._seen: dict[Path, _Seen] = {}  # a file is parsed again only when it has changed

    def list(self, model: str) -> Listing:
        listing = Listing()
        for path in self._files(model):
            try:
                content = self._inspect(path)
            except FileNotFoundError:  # removed since the folder was listed
                continue
            except OSError as error:
                content = UnreadableBucket(f"cannot be read ({error.strerror})")
            if isinstance(content, Header):
                listing.headers.append(content)
            else:
                listing.problems.append(f"The stored bucket {path.name} {content}.")
        return listing

    def read(self, header: Header) -> Blobs:
        path = self._path(header)
        try:
            stamp = _stamp(path)
            with open(path, "rb") as file:
                return bucket_file.read_blobs(file)
        except OSError as error:
            raise UnreadableBucket(f"The stored bucket {path.name} cannot be read ({error.strerror}).") from error
        except UnreadableBucket as error:
            self._seen[path] = _Seen(stamp, type(error)(str(error)))
            raise UnreadableBucket(f"The stored bucket {path.name} {error}.") from error

    def write(self, header: Header, blobs: Blobs) -> None:
        path = self._path(header)
        write_atomically(path, bucket_file.encode(header, blobs))
        self._clear_damaged(path.parent)

    def remove(self, header: Header) -> None:
        self._path(header).unlink(missing_ok=True)

    def read_runs(self, model: str, name: str) -> int | None:
        try:
            count = json.loads(self._runs_path(model, name).read_bytes())["runs"]
        except (OSError, KeyError, TypeError, ValueError):
            return None
        return count if type(count) is int and count >= 0 else None

    def write_runs(self, model: str, name: str, count: int) -> None:
        # Not durable: this is written after every run, and a lost count is a defined case.
        write_atomically(self._runs_path(model, name), json.dumps({"runs": count}).encode(), durable=False)

    def _path(self, header: Header) -> Path:
        return self.folder / header.key["model"] / f"{header.id}{_SUFFIX}"

    def _runs_path(self, model: str, name: str) -> Path:
        return self.folder / model / f"runs-{name}.json"

    def _files(self, model: str) -> tuple[Path, ...]:
        try:
            return tuple(sorted(path for path in (self.folder / model).iterdir() if path.suffix == _SUFFIX))
        except OSError:
            return ()

    def _inspect(self, path: Path) -> Header | UnreadableBucket:
        stamp = _stamp(path)
        seen = self._seen.get(path)
        if seen is None or seen.stamp != stamp:
            try:
                with open(path, "rb") as file:
                    seen = _Seen(stamp, bucket_file.read_header(file))
            except UnreadableBucket as error:
                seen = _Seen(stamp, type(error)(str(error)))  # a copy, without the traceback's frames
            if isinstance(seen.content, Header) and self._path(seen.content) != path:
                seen = _Seen(stamp, UnreadableBucket(f"was renamed or moved from {self._path(seen.content).name}"))
            self._seen[path] = seen
        return seen.content

    def _clear_damaged(self, folder: Path) -> None:
        """A damaged file stays, and is reported, until a build has had the chance to replace it."""
        for path, seen in tuple(self._seen.items()):
            if path.parent == folder and isinstance(seen.content, DamagedBucket):
                with contextlib.suppress(OSError):
                    if _stamp(path) == seen.stamp:
                        path.unlink()


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
