"""A remote object is a line with a signature, then its content. One object, so that both arrive or neither."""

from __future__ import annotations

import hmac

from .bucket_file import UnreadableBucket

_MARK = b"shape-cache hmac-sha256 "


def sign(key: bytes, name: str, content: bytes) -> bytes:
    return _MARK + _signature(key, name, content) + b"\n" + content


def verified(key: bytes, name: str, data: bytes) -> bytes:
    """The content. Nothing may parse a remote's bytes before this has."""
    line, _, content = data.partition(b"\n")
    if not line.startswith(_MARK):
        raise UnreadableBucket("is not signed")
    if not hmac.compare_digest(line.removeprefix(_MARK), _signature(key, name, content)):
        raise UnreadableBucket("was signed with another key, or has been changed since")
    return content


def _signature(key: bytes, name: str, content: bytes) -> bytes:
    """Over the name too, or one signed object could be put in the place of another."""
    return hmac.new(key, name.encode() + b"\n" + content, "sha256").hexdigest().encode()
