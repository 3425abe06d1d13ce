"""Seeded properties of the bucket reader and of the key."""

import io
import json
import tempfile
from dataclasses import replace

import pytest
from hypothesis import assume, configuration, given, settings
from hypothesis import strategies as st
from support.buckets import MODEL, made_up

from shape_cache.buckets.header import key_changes
from shape_cache.store import UnreadableBucket, bucket_file, signing
from shape_cache.store.bucket_file import DamagedBucket, OtherFormat

configuration.set_hypothesis_home_dir(f"{tempfile.gettempdir()}/shape-cache-hypothesis")
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
HEADER, BLOBS = made_up(0, size=200)
DATA = bucket_file.encode(HEADER, BLOBS)
keys = st.dictionaries(st.text(min_size=1, max_size=8), st.text(max_size=8), max_size=5)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=6,
)


def decoded(data):
    """None if it is refused."""
    try:
        return bucket_file.decode(data, MODEL, HEADER.id)[:2]
    except UnreadableBucket:
        return None


def with_metadata(metadata):
    text = json.dumps({"__metadata__": metadata}).encode()
    return len(text).to_bytes(8, "little") + text


@seeded
@given(keys, st.dictionaries(st.from_regex(r"[a-z/.]{1,12}", fullmatch=True), st.binary(max_size=64), max_size=4))
def test_what_is_written_is_read_back(key, blobs):
    header = replace(HEADER, key=key | {"model": MODEL}, packages=key)
    data = bucket_file.encode(header, blobs)
    assert bucket_file.decode(data, MODEL, header.id)[:2] == (header, blobs)
    assert bucket_file.read_header(io.BytesIO(data), MODEL, header.id) == header


@seeded
@given(
    st.lists(st.tuples(st.integers(0, len(DATA)), st.integers(0, 40), st.binary(max_size=8)), min_size=1, max_size=4)
)
def test_any_splices_give_the_same_bucket_or_none(splices):
    data = DATA
    for start, length, inserted in splices:
        data = data[:start] + inserted + data[start + length :]
    assert decoded(data) in (None, (HEADER, BLOBS))


def test_every_shorter_file_and_every_other_format_digit_is_damaged_and_not_newer():
    digits = [DATA.replace(b'"format":"1"', b'"format":"%d"' % digit) for digit in (0, *range(2, 10))]
    for data in (*(DATA[:length] for length in range(len(DATA))), *digits):
        with pytest.raises(DamagedBucket):
            bucket_file.decode(data, MODEL, HEADER.id)


@seeded
@given(st.binary(max_size=64) | values.map(with_metadata) | st.just(b"\xff" * 8 + b"[" * 100_000))
def test_anything_else_is_refused_with_a_reason(data):
    assert decoded(data) is None


@seeded
@given(st.sampled_from(["key", "graph", "coverage", "new"]), values)
def test_a_wrong_header_under_a_right_checksum_is_refused(field, value):
    metadata = json.loads(DATA[8 : 8 + int.from_bytes(DATA[:8], "little")])["__metadata__"]
    metadata["header"] = json.dumps(json.loads(metadata["header"]) | {field: value})
    metadata["header_sha256"] = bucket_file._checksum("1", metadata["header"], {})
    with pytest.raises(UnreadableBucket) as refusal:
        bucket_file.read_header(io.BytesIO(with_metadata(metadata)), MODEL, HEADER.id)
    assert not isinstance(refusal.value, OtherFormat)


@seeded
@given(keys, keys)
def test_keys_differ_just_when_ids_do_and_each_difference_is_named(old, more):
    new = {**more, **dict(list(old.items())[1:])}
    assert (replace(HEADER, key=old).id == replace(HEADER, key=new).id) == (old == new)
    changed = {name for name in (*old, *new) if old.get(name) != new.get(name)}
    expected = [f"{name} changed from {old.get(name, 'unset')} to {new.get(name, 'unset')}" for name in changed]
    assert sorted(key_changes(old, new)) == sorted(expected)


@seeded
@given(keys, st.randoms(use_true_random=False))
def test_the_order_of_ingredients_does_not_count(key, random):
    shuffled = dict(random.sample(list(key.items()), len(key)))
    assert replace(HEADER, key=key).id == replace(HEADER, key=shuffled).id


@seeded
@given(st.binary(max_size=32), st.integers(0, 120), st.integers(0, 3), st.binary(max_size=3))
def test_no_change_to_a_signed_object_passes_with_other_content(content, start, length, inserted):
    signed = signing.sign(b"key", "name", content)
    assert signing.verified(b"key", "name", signed) == content
    changed = signed[:start] + inserted + signed[start + length :]
    assume(changed.rstrip(b"\n") != signed.rstrip(b"\n"))
    for key, name, data in ((b"key", "name", changed), (b"other", "name", signed), (b"key", "other", signed)):
        with pytest.raises(UnreadableBucket):
            signing.verified(key, name, data)
