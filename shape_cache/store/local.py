"""The store in a folder: `<model hash>/<bucket id>.safetensors`, with notes and counts of runs beside them."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from ..bucket import Header
from ..digest import is_digest
from ..files import write_atomically
from ..notes import Notes
from ..process import variable
from . import bucket_file
from .interface import Blobs, DamagedBucket, Listing, UnreadableBucket

_SUFFIX = ".safetensors"
_NOTES = "model.json"
_OWN_FILE = re.compile(r"[0-9a-f]{16}\.safetensors|runs-[0-9a-f]{16}\.json|model\.json|[0-9a-f]{12}\.tmp")


def store_folder(host_default: str | os.PathLike[str] | None = None) -> Path:
    """`SHAPE_CACHE_DIR`, else the host's own folder, else the platform's cache folder."""
    if chosen := variable("SHAPE_CACHE_DIR") or host_default:
        return Path(chosen)
    import platformdirs  # only here, so that a clone in ComfyUI needs nothing installed

    return Path(platformdirs.user_cache_dir("shape-cache", appauthor=False))


class _Stamp(NamedTuple):
    inode: int
    size: int
    modified: int
    changed: int


@dataclass
class _Seen:
    stamp: _Stamp
    content: Header | UnreadableBucket


class LocalStore:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self._seen: dict[Path, _Seen] = {}  # a file is parsed again only when it has changed

    def models(self) -> tuple[str, ...]:
        return tuple(path.name for path in _entries(self.folder) if is_digest(path.name) and _own_files(path))

    def list(self, model: str) -> Listing:
        listing = Listing()
        for path in (path for path in _entries(self.folder / model) if path.suffix == _SUFFIX):
            try:
                seen = self._inspect(path)
                content, listing.sizes[path.stem] = seen.content, seen.stamp.size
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

    def remove_bucket(self, model: str, id: str) -> bool:
        return self._unlink(self._own_folder(model) / f"{_checked(id)}{_SUFFIX}")

    def remove_model(self, model: str) -> bool:
        """Files that someone else has put in the model's folder stay."""
        folder = self._own_folder(model)
        found = [self._unlink(path) for path in _own_files(folder)]
        with contextlib.suppress(OSError):
            folder.rmdir()
        return any(found)

    def read_notes(self, model: str) -> Notes:
        try:
            return Notes.from_json(json.loads((self.folder / model / _NOTES).read_bytes()))
        except (OSError, ValueError):
            return Notes()

    def write_notes(self, model: str, notes: Notes) -> None:
        write_atomically(self.folder / model / _NOTES, json.dumps(asdict(notes)).encode(), durable=False)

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

    def _own_folder(self, model: str) -> Path:
        """For removing: a link, or a Windows junction, would take that outside the store."""
        folder = self.folder / _checked(model)
        if folder.resolve() != self.folder.resolve() / model:
            raise PermissionError(errno.EPERM, "the model's folder is a link to another place")
        return folder

    def _unlink(self, path: Path) -> bool:
        self._seen.pop(path, None)
        try:
            path.unlink()
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def _inspect(self, path: Path) -> _Seen:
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
        return seen

    def _clear_damaged(self, folder: Path) -> None:
        """A damaged file stays, and is reported, until a build has had the chance to replace it."""
        for path, seen in tuple(self._seen.items()):
            if path.parent == folder and isinstance(seen.content, DamagedBucket):
                with contextlib.suppress(OSError):
                    if _stamp(path) == seen.stamp:
                        path.unlink()


def _stamp(path: Path) -> _Stamp:
    status = path.stat()
    return _Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def _own_files(folder: Path) -> list[Path]:
    return [path for path in _entries(folder) if _OWN_FILE.fullmatch(path.name)]


def _checked(name: str) -> str:
    if not is_digest(name):
        raise ValueError(f"{name!r} is not 16 lowercase hexadecimal digits")
    return name
