"""The store in a folder: `<model hash>/<bucket id>.safetensors`, with notes and counts of runs beside them."""

from __future__ import annotations

import contextlib
import errno
import json
import logging
import os
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..buckets.header import Header, Key, install_of
from ..util.amounts import count_words, size_words
from ..util.digest import is_digest
from ..util.files import read_json, write_atomically
from ..util.recent import Recent
from . import bucket_file, eviction, paths
from .bucket_file import Blobs, DamagedBucket, OtherFormat, UnreadableBucket
from .config import Config
from .key_index import Groups, KeyIndex
from .notes import Notes
from .paths import StoredFile

log = logging.getLogger("shape_cache")

_REMEMBERED_HEADERS = 2048  # of some tens of kilobytes each


class _Stamp(NamedTuple):
    inode: int
    size: int
    modified: int
    changed: int


@dataclass
class _Seen:
    stamp: _Stamp
    content: Header | UnreadableBucket


@dataclass
class Listing:
    headers: list[Header] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # a sentence for each file that cannot be used
    other_keys: list[Key] = field(default_factory=list)  # after a lookup, to explain a miss. Some name no region
    outdated: dict[str, list[str]] = field(default_factory=dict)  # by region, what the engine has found to be changed


class Store:
    """It takes no lock. Every file is replaced whole, so any number of processes may share the folder.

    Methods that write raise OSError, which the engine reports before it goes on.
    """

    def __init__(self, folder: str | os.PathLike[str], config: Config | None = None) -> None:
        self.folder, self.config = Path(folder).expanduser().absolute(), config or Config()
        self._seen: Recent[Path, _Seen] = Recent(_REMEMBERED_HEADERS)  # a file is parsed again only if it changes
        self._indexes: dict[str, KeyIndex] = {}

    def models(self) -> tuple[str, ...]:
        names = filter(is_digest, paths.names_in(self.folder))
        return tuple(name for name in names if paths.own_names(self.folder / name))

    def entries(self, model: str | None = None) -> Sequence[StoredFile]:
        """The bucket files of one model or of all. None is opened."""
        models = [model] if model else filter(is_digest, paths.names_in(self.folder))
        return [entry for name in models for entry in paths.entries_in(self.folder / name)]

    def list(self, model: str, ids: Collection[str] | None = None) -> Listing:
        listing = Listing()
        for id in self._ids(model) if ids is None else sorted(ids):
            try:
                content = self._inspect(self.path(model, id)).content
            except FileNotFoundError:  # removed since the folder was listed
                continue
            except OSError as error:
                content = UnreadableBucket(f"cannot be read ({error.strerror})")
            if isinstance(content, Header):
                listing.headers.append(content)
            else:
                listing.problems.append(f"The stored build {id}{paths.SUFFIX} {content}.")
        return listing

    def lookup(self, install: Key) -> Listing:
        """The buckets of one model, policy and environment. Its time hardly depends on how many others there are."""
        model = install["model"]
        ids = set(self._ids(model))
        others = [(key, members) for key, members in self._groups(model, ids) if install_of(key) != install]
        listing = self.list(model, ids.difference(*(members for _, members in others)))
        listing.headers = [header for header in listing.headers if install_of(header.key) == install]
        listing.other_keys = [key for key, _ in others]
        listing.problems += self.config.problems
        return listing

    def read(self, header: Header) -> Blobs:
        return self.load(header.key["model"], header.id).blobs

    def load(self, model: str, id: str) -> bucket_file.Content:
        """All of a bucket, checked. It is read in one go, so a replace or an eviction cannot tear it."""
        path = self.path(model, id)
        try:
            stamp = _stamp(path)
            return bucket_file.decode(path.read_bytes(), model, id)
        except OSError as error:
            gone = isinstance(error, FileNotFoundError)
            cause = "was evicted or removed" if gone else f"cannot be read ({error.strerror})"
            raise UnreadableBucket(f"The stored build {path.name} {cause}.") from error
        except UnreadableBucket as error:
            self._seen[path] = _Seen(stamp, type(error)(str(error)))
            raise type(error)(f"The stored build {path.name} {error}.") from error

    def write(self, header: Header, blobs: Blobs) -> None:
        self.put(header, bucket_file.encode(header, blobs))
        self.tidy([header])

    def put(self, header: Header, data: bytes) -> None:
        """Writes an encoded bucket. `tidy` must follow."""
        try:
            write_atomically(self.path(header.key["model"], header.id), data)
        except PermissionError:  # on Windows, while another process reads its own build of this bucket
            if not self.is_intact(header.key["model"], header.id):
                raise

    def is_intact(self, model: str, id: str) -> bool:
        try:
            self.load(model, id)
        except UnreadableBucket:
            return False
        return True

    def tidy(self, new: Collection[Header]) -> Sequence[StoredFile]:
        """After a write: clears away what is broken, and evicts others than the new buckets. Gives those."""
        for path in eviction.leftovers(self.folder):
            with contextlib.suppress(OSError):
                path.unlink()
        for model in {header.key["model"] for header in new}:
            self._groups(model, self._ids(model))
            self._clear_damaged(self.folder / model)
        if not (limit := self.config.max_size):
            return []
        kept = {header.id for header in new}
        gone = eviction.evict(self.entries(), limit, lambda entry: entry.id not in kept and self._evict(entry))
        if gone:
            log.info("Shape Cache evicted %s to stay within %s.", count_words(len(gone), "bucket"), size_words(limit))
        return gone

    def touch(self, header: Header) -> None:
        """Puts the bucket last in line for eviction."""
        with contextlib.suppress(OSError):
            os.utime(self.path(header.key["model"], header.id))

    def status(self) -> dict[str, Any]:
        """For anyone to read: it holds no secret."""
        return {"max_bytes": self.config.max_size, "remote": None, "problems": [*self.config.problems]}

    def wait(self, timeout: float | None = None) -> bool:
        """Until nothing is left to upload. False after `timeout` seconds."""
        return True

    def pin(self, model: str, id: str | None, *, pinned: bool) -> None:
        """Without an id, the whole model, with the buckets that it is yet to get."""
        path = self.own_folder(model) / paths.pin_name(id)
        if pinned:
            path.touch()
        else:
            self._unlink(path)

    def remove_bucket(self, model: str, id: str) -> bool:
        found = self._unlink(self.own_folder(model) / f"{paths.checked(id)}{paths.SUFFIX}")
        self.pin(model, id, pinned=False)
        if (notes := self.read_notes(model)).forget(id):
            with contextlib.suppress(OSError):
                self.write_notes(model, notes)
        return found

    def remove_unchanged(self, entry: StoredFile) -> bool:
        """Not if a job has used it, or a build has replaced it, since it was listed. Its pin stays."""
        path = self.own_folder(entry.model) / f"{entry.id}{paths.SUFFIX}"
        with contextlib.suppress(FileNotFoundError):
            if path.stat().st_mtime != entry.used_at:
                return False
        self._unlink(path)
        return True

    def remove_model(self, model: str) -> bool:
        """Files that someone else has put in the model's folder stay."""
        folder = self.own_folder(model)
        found = [self._unlink(folder / name) for name in paths.own_names(folder)]
        with contextlib.suppress(OSError):
            folder.rmdir()
        return any(found)

    def read_notes(self, model: str) -> Notes:
        try:
            return Notes.from_json(read_json(self.folder / model / paths.NOTES, paths.LARGEST_NOTES))
        except (OSError, ValueError):
            return Notes()

    def write_notes(self, model: str, notes: Notes) -> None:
        write_atomically(self.folder / model / paths.NOTES, json.dumps(asdict(notes)).encode(), durable=False)

    def read_runs(self, model: str, name: str) -> int | None:
        """A count of finished runs, or None where it cannot be read."""
        try:
            return paths.count_in(read_json(self._runs_path(model, name), paths.LARGEST_COUNT))
        except (OSError, ValueError):
            return None

    def write_runs(self, model: str, name: str, count: int) -> None:
        # Not durable: this is written after every run, and a lost count is a defined case.
        write_atomically(self._runs_path(model, name), json.dumps({"runs": count}).encode(), durable=False)

    def path(self, model: str, id: str) -> Path:
        return self.folder / model / f"{id}{paths.SUFFIX}"

    def own_folder(self, model: str) -> Path:
        """For removing and importing: a link, or a Windows junction, would take that outside the store."""
        folder = self.folder / paths.checked(model)
        if folder.resolve() != self.folder.resolve() / model:
            raise PermissionError(errno.EPERM, "the model's folder is a link to another place")
        return folder

    def _runs_path(self, model: str, name: str) -> Path:
        return self.folder / model / paths.runs_name(name)

    def _ids(self, model: str) -> Sequence[str]:
        return paths.ids_among(paths.names_in(self.folder / model))

    def _groups(self, model: str, ids: Collection[str]) -> Groups:
        index = self._indexes.setdefault(model, KeyIndex(self.folder / model / paths.INDEX))
        return index.groups(ids, lambda unknown: self.list(model, unknown).headers)

    def _evict(self, entry: StoredFile) -> bool:
        try:
            content = self._inspect(self.path(entry.model, entry.id)).content
            return not isinstance(content, OtherFormat) and self.remove_unchanged(entry)
        except OSError as error:  # another process was quicker, or on Windows has it open
            return isinstance(error, FileNotFoundError)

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
                    seen = _Seen(stamp, bucket_file.read_header(file, path.parent.name, path.stem))
            except UnreadableBucket as error:
                seen = _Seen(stamp, type(error)(str(error)))  # a copy, without the traceback's frames
            self._seen[path] = seen
        return seen

    def _clear_damaged(self, folder: Path) -> None:
        """A damaged file stays, and is reported, until a build has had the chance to replace it."""
        for path, seen in self._seen.snapshot().items():
            if path.parent == folder and isinstance(seen.content, DamagedBucket):
                with contextlib.suppress(OSError):
                    if _stamp(path) == seen.stamp:
                        path.unlink()


def _stamp(path: Path) -> _Stamp:
    status = path.stat()
    return _Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
