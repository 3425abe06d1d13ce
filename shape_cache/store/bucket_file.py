"""The bucket format: a safetensors file of byte tensors with a JSON header and checksums."""

from __future__ import annotations

import hashlib
import json
from typing import Any, BinaryIO

import numpy
import safetensors
import safetensors.numpy

from ..bucket import Header
from .interface import Blobs, DamagedBucket, UnreadableBucket

FORMAT = 1
_ABOUT = ("built_for", "fused_norms", "favourite")


def encode(header: Header, blobs: Blobs) -> bytes:
    fields = header.to_json()
    # Outside `header`, which the first readers of this format take for damaged if it has a field that is new to them.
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


def read_header(file: BinaryIO) -> Header:
    """Reads only the start of the file."""
    metadata = _metadata(file)
    try:
        about = json.loads(metadata.get("about", "{}"))
        return Header.from_json(
            json.loads(metadata["header"]) | {name: about[name] for name in _ABOUT if name in about}
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DamagedBucket("is damaged (its header is not a bucket's)") from error


def read_blobs(file: BinaryIO) -> Blobs:
    metadata = _metadata(file)
    file.seek(0)
    try:
        blobs = {name: bytes(tensor["data"]) for name, tensor in safetensors.deserialize(file.read())}
    except safetensors.SafetensorError as error:
        raise DamagedBucket("is damaged (it is cut short or its index is broken)") from error
    if metadata.get("sha256") != _checksum(metadata["format"], metadata["header"], blobs):
        raise DamagedBucket("is damaged (its checksum does not match)")
    return blobs


def _metadata(file: BinaryIO) -> dict[str, Any]:
    # Not `safe_open`: it maps the file, which on Windows blocks another process's replace.
    size = file.seek(0, 2)
    file.seek(0)
    try:
        metadata = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), size)))["__metadata__"]
        texts = ["header", *["about"] * ("about" in metadata or "about_sha256" in metadata)]
        intact = all(metadata[f"{name}_sha256"] == _checksum(metadata["format"], metadata[name], {}) for name in texts)
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedBucket("is damaged (its header cannot be read)") from error
    if not intact:
        raise DamagedBucket("is damaged (its header's checksum does not match)")
    if metadata["format"] != str(FORMAT):
        raise UnreadableBucket(f"has format {metadata['format']}, and this release reads format {FORMAT}")
    return dict(metadata)


def _checksum(version: str, header: str, blobs: Blobs) -> str:
    names = sorted(blobs)
    checksum = hashlib.sha256(json.dumps([version, header, [(name, len(blobs[name])) for name in names]]).encode())
    for name in names:
        checksum.update(blobs[name])
    return checksum.hexdigest()
