"""Buckets with made-up content, for what concerns only the store, and a way to run its commands."""

import contextlib
import io
import json
import os
import random

from shape_cache.buckets.coverage import Coverage, Shapes
from shape_cache.buckets.header import Header, install_of
from shape_cache.buckets.machine import interpreter
from shape_cache.buckets.trie import Step
from shape_cache.cli import main
from shape_cache.store import Store, bucket_file
from shape_cache.util.digest import digest

from . import ROOT

RELEASED_WAN = ROOT / "tests" / "engine" / "store" / "released" / "format-1-comfyui-wan"
MODEL, OTHER_MODEL = "a" * 16, "b" * 16
SIGNING_KEY = "the signing key of these tests, 0123456789"


def made_up(number, model=MODEL, size=10_000, steps=2, **ingredients):
    """A header and its blobs."""
    key = {"format": "1", "model": model, **interpreter(), "device": "cpu", **ingredients, "region": digest("region")}
    shapes = Shapes({"x": "float32, 3 dimensions, cpu"}, {}, {"x:0": 1, "x:1": 16, "x:2": 8})
    coverage = Coverage(shapes, [], [[">=", "x:1", 2]])
    operations = [Step("add", f"model/blocks.py:{line}") for line in range(steps)]
    header = Header(key, "Block", digest(number), coverage, operations, 1.5)
    return header, {"program.py": random.Random(number).randbytes(size)}


def stocked(folder, count, model=MODEL, **options):
    """The headers of new buckets, the one that was used longest ago first."""
    store, headers = Store(folder), []
    for number in range(count):
        header, blobs = made_up(number, model, **options)
        store.put(header, bucket_file.encode(header, blobs))
        os.utime(path_of(folder, header), (1e9 + number, 1e9 + number))
        headers.append(header)
    return headers


def path_of(folder, header):
    return Store(folder).path(header.key["model"], header.id)


def looked_up(store, header):
    return store.lookup(install_of(header.key))


def ids_in(folder):
    return {path.stem for path in folder.glob("*/*.safetensors")}


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flipped(data, index):
    return data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]


def flip(path, index=None):
    data = path.read_bytes()
    path.write_bytes(flipped(data, len(data) // 2 if index is None else index))


def of_a_later_format(folder, model=MODEL):
    """As little as a later release must keep: a safetensors file whose metadata has `format`."""
    metadata = json.dumps({"__metadata__": {"format": "2", "anything": "else"}}).encode()
    path = folder / model / f"{'f' * 16}.safetensors"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(len(metadata).to_bytes(8, "little") + metadata)
    os.utime(path, (1, 1))
    return path


def command(folder, *arguments):
    """The exit status, and all that was printed."""
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            status = main([*map(str, arguments), "--store", str(folder)])
        except SystemExit as exit:
            status = exit.code
    return status, output.getvalue()


def answer(folder, *arguments, status=0):
    found, output = command(folder, *arguments, "--json")
    assert found == status, output
    return json.loads(output[output.index("{\n") :])
