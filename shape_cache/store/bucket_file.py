"""The bucket format: a safetensors file of byte tensors with a JSON header and checksums."""

from __future__ import annotations

import hashlib
import io
import json
import re
from typing import Any, BinaryIO, NamedTuple

import numpy
import safetensors
import safetensors.numpy

from ..buckets.header import Header

FORMAT = 1
LARGEST_BYTES = 256 * 10**6  # of a bucket that comes from elsewhere
_ABOUT = ("built_for", "favourite", "packages")  # the format has these apart from `header`, whose fields are fixed


Blobs = dict[str, bytes]


class UnreadableBucket(Exception):
    """A stored bucket cannot be used; the message says why."""


class DamagedBucket(UnreadableBucket):
    """Its bytes are not the ones that were written."""


class OtherFormat(UnreadableBucket):
    """A later release wrote it. It is never changed or evicted."""


class Content(NamedTuple):
    header: Header
    blobs: Blobs
    data: bytes  # the whole file


def encode(header: Header, blobs: Blobs) -> bytes:
    fields = header.to_json()
    about = json.dumps({name: fields.pop(name) for name in _ABOUT})
    text = json.dumps(fields)
    metadata = {
        "format": str(FORMAT),
        "header": text,
        "header_sha256": _checksum(str(FORMAT), text, {}),
        "sha256": _checksum(str(FORMAT), text, blobs),
        "about": about,
        "about_sha256": _checksum(str(FORMAT), about, {}),
    }
    return safetensors.numpy.save({name: numpy.frombuffer(blob, numpy.uint8) for name, blob in blobs.items()}, metadata)


def read_header(file: BinaryIO, model: str, id: str) -> Header:
    """Reads only the start of the file, which has to be that bucket's."""
    return _header(_metadata(file), model, id)


def decode(data: bytes, model: str, id: str) -> Content:
    metadata = _metadata(io.BytesIO(data))
    header = _header(metadata, model, id)
    try:
        blobs = {name: bytes(tensor["data"]) for name, tensor in safetensors.deserialize(data)}
    except safetensors.SafetensorError as error:
        raise DamagedBucket("is damaged (it is cut short or its index is broken)") from error
    if metadata.get("sha256") != _checksum(metadata["format"], metadata["header"], blobs):
        raise DamagedBucket("is damaged (its checksum does not match)")
    return Content(header, blobs, data)


def _header(metadata: dict[str, Any], model: str, id: str) -> Header:
    try:
        about = json.loads(metadata.get("about", "{}"))
        header = Header.from_json(
            json.loads(metadata["header"]) | {name: about[name] for name in _ABOUT if name in about}
        )
        place = header.key["model"], header.id
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise DamagedBucket("is damaged (its header is not a build's)") from error
    if place != (model, id):
        raise UnreadableBucket(f"was renamed or moved from {header.id}.safetensors")
    return header


def _metadata(file: BinaryIO) -> dict[str, Any]:
    # Not `safe_open`: it maps the file, which on Windows blocks another process's replace.
    size = file.seek(0, 2)
    file.seek(0)
    try:
        metadata = dict(json.loads(file.read(min(int.from_bytes(file.read(8), "little"), size)))["__metadata__"])
        version = metadata["format"]
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise DamagedBucket("is damaged (its header cannot be read)") from error
    texts = ["header", *["about"] * ("about" in metadata or "about_sha256" in metadata)]
    intact = [metadata.get(f"{name}_sha256") == _checksum(str(FORMAT), metadata.get(name, ""), {}) for name in texts]
    if version == str(FORMAT) and all(intact):
        return metadata
    # A later format may have any checksums. One of this format's own shows that the number has been damaged.
    if re.fullmatch("[1-9][0-9]{0,5}", str(version)) and int(version) > FORMAT and not any(intact):
        raise OtherFormat(f"has format {version}, and this release reads format {FORMAT}; update Shape Cache to use it")
    raise DamagedBucket("is damaged (its header's checksum does not match)")


def _checksum(version: str, header: str, blobs: Blobs) -> str:
    names = sorted(blobs)
    checksum = hashlib.sha256(json.dumps([version, header, [(name, len(blobs[name])) for name in names]]).encode())
    for name in names:
        checksum.update(blobs[name])
    return checksum.hexdigest()
