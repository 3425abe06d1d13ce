"""An export: a zip of the store's own files, with a manifest that names its format."""

from __future__ import annotations

import contextlib
import json
import stat
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from ..buckets.header import Header, install_of
from ..errors import ShapeCacheError
from ..util.amounts import size_words
from ..util.digest import digest, is_digest
from ..util.files import parsed_json, write_atomically, writing_atomically
from . import bucket_file, paths
from .bucket_file import OtherFormat, UnreadableBucket
from .local import Store

FORMAT = 1
MANIFEST = "shape-cache-export.json"
MOST_FILES = 200_000


class BadArchive(ShapeCacheError):
    """Nothing of it has been imported."""


def write(path: Path, store: Store, buckets: Iterable[bucket_file.Content]) -> list[Header]:
    """The buckets, with their pins and their models' notes and counts of runs. Raises OSError."""
    headers = []
    with writing_atomically(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for header, _, data in buckets:
            archive.writestr(f"{header.key['model']}/{header.id}{paths.SUFFIX}", data)
            headers.append(header)
        if not headers:
            raise BadArchive("There is no intact bucket to export.")
        for name in sorted(companions(headers)):
            with contextlib.suppress(FileNotFoundError), open(store.folder / name, "rb") as source:
                if (cleaned := _cleaned(name, source.read(_largest(name)))) is not None:
                    archive.writestr(name, cleaned)
        archive.writestr(MANIFEST, json.dumps({"format": FORMAT, "files": len(archive.namelist())}))
    return headers


def companions(headers: Collection[Header]) -> set[str]:
    """The paths of the small files that go with these buckets. No others are exported or imported."""
    return {
        f"{header.key['model']}/{name}"
        for header in headers
        for name in (
            *(paths.NOTES, paths.MODEL_PIN, paths.pin_name(header.id)),
            paths.runs_name(digest(install_of(header.key))),
        )
    }


def _largest(name: str) -> int:
    if name.endswith(paths.SUFFIX):
        return bucket_file.LARGEST_BYTES
    return paths.LARGEST_NOTES if name.endswith(paths.NOTES) else paths.LARGEST_COUNT


def _cleaned(name: str, data: bytes) -> bytes | None:
    """A small file as it is passed on. None for a damaged one, which jobs make again."""
    if name.endswith(".pin"):
        return b""
    try:
        content = parsed_json(data)
    except ValueError:
        return None
    if name.endswith(paths.NOTES):
        return data if isinstance(content, dict) else None
    count = paths.count_in(content)
    return None if count is None else json.dumps({"runs": count}).encode()


class Archive:
    """Raises BadArchive. Opening it checks all names and sizes, and `check` one file's content."""

    def __init__(self, path: Path, limit: int | None) -> None:
        self._path = path
        with self._refusing("is not an export"):
            self._zip = zipfile.ZipFile(path)
        try:
            self.members = self._checked_members(limit)
        except BadArchive:
            self.close()
            raise

    def close(self) -> None:
        self._zip.close()

    def check(self, member: zipfile.ZipInfo) -> Header | OtherFormat | None:
        """None for a file that is no bucket."""
        try:
            content = self._content(member)
        except OtherFormat as error:
            return OtherFormat(f"The bucket {member.filename} {error}.")
        return content.header if isinstance(content, bucket_file.Content) else None

    def unpack(self, member: zipfile.ZipInfo, store: Store) -> bool:
        """Whether the store lacked it. What the store has stays as it is. Raises OSError."""
        model, _, name = member.filename.partition("/")
        content, path = self._content(member), store.own_folder(model) / name
        if isinstance(content, bytes):
            cleaned = None if path.exists() else _cleaned(name, content)
            if is_new := cleaned is not None:
                write_atomically(path, cleaned or b"")
        elif is_new := not store.is_intact(model, content.header.id):
            store.put(content.header, content.data)
        return is_new

    def _checked_members(self, limit: int | None) -> list[zipfile.ZipInfo]:
        members = [member for member in self._zip.infolist() if member.filename != MANIFEST]
        with self._refusing(f"is not an export: it has no readable {MANIFEST}"):
            manifest = parsed_json(self._bytes(self._zip.getinfo(MANIFEST), paths.LARGEST_COUNT))
            version = manifest["format"]
        if version != FORMAT:
            raise self._refusal(f"has format {version!r:.20}, and this release reads format {FORMAT}")
        if len(members) > MOST_FILES:
            raise self._refusal(f"has more than {MOST_FILES} files")
        for member in members:
            model, _, name = member.filename.partition("/")
            if not (is_digest(model) and paths.PORTABLE_FILE.fullmatch(name)):
                raise self._refusal(f"holds {member.filename!r:.80}, which is no path in a store")
            if stat.S_IFMT(member.external_attr >> 16) not in (0, stat.S_IFREG):
                raise self._refusal(f"holds {member.filename}, which is no plain file")
            if member.file_size > (largest := _largest(name)):
                raise self._refusal(f"holds {member.filename}, which is larger than {size_words(largest)}")
        total = sum(member.file_size for member in members)
        if limit and total > limit:
            raise self._refusal(f"unpacks to {size_words(total)}, which is more than the limit of {size_words(limit)}")
        if not len(members) == len({member.filename for member in members}) == manifest.get("files"):
            raise self._refusal("has other files than it was written with")
        return members

    def _content(self, member: zipfile.ZipInfo) -> bucket_file.Content | bytes:
        with self._refusing(f"is damaged at {member.filename}"):
            data = self._bytes(member, member.file_size)
        model, _, name = member.filename.partition("/")
        try:
            return bucket_file.decode(data, model, Path(name).stem) if name.endswith(paths.SUFFIX) else data
        except OtherFormat:
            raise
        except UnreadableBucket as error:
            raise self._refusal(f"holds {member.filename}, which {error}") from None

    def _bytes(self, member: zipfile.ZipInfo, limit: int) -> bytes:
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # the others unpack without a bound
            raise ValueError("it is packed in another way")
        with self._zip.open(member) as file:
            return file.read(limit + 1)

    @contextlib.contextmanager
    def _refusing(self, words: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._refusal(f"cannot be read ({error.strerror})") from None
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, TypeError, ValueError):
            raise self._refusal(words) from None

    def _refusal(self, words: str) -> BadArchive:
        return BadArchive(f"{self._path} {words}. Nothing was imported.")
