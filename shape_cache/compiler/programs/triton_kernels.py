"""A built Triton kernel as bytes: the configuration that won its tuning, and Triton's files for that one."""

from __future__ import annotations

import contextlib
import io
import json
import threading
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...util.digest import digest
from ...util.files import ensure_content, write_atomically

_GROUP = "__grp__"  # Triton's index of a kernel's files; it holds absolute paths, so it is written anew
_MANIFEST = "manifest"


def start_up() -> None:
    """Imports what `load` needs, which takes seconds. A host calls it while it has nothing else to do."""
    with contextlib.suppress(Exception):  # `load` will meet it again, and report it
        from torch._inductor import codecache, select_algorithm  # noqa: F401
        from torch._inductor.runtime import triton_heuristics  # noqa: F401


def dump(kernel: Any) -> bytes:
    if len(kernel.launchers) != 1:
        raise RuntimeError(f"the kernel {kernel.fn.__name__} has not been tuned")
    (launcher,) = kernel.launchers
    return pack(kernel, launcher.config, launcher.cache_hash)


def load(name: str, source: str, blob: bytes) -> Any:
    kernel = getattr(module_of(source), name)
    if len(kernel.launchers) != 1:  # else an equal kernel of another graph is loaded and tuned
        adopt(kernel, blob)
        kernel._make_launchers()  # not a full `precompile`, which may add configurations to try
    return kernel


def module_of(source: str) -> Any:
    from torch._inductor.codecache import PyCodeCache

    _, path = PyCodeCache.write(source)  # which keeps a file that is there, whatever it holds
    if Path(path).read_bytes().replace(b"\r\n", b"\n") != source.encode():
        write_atomically(Path(path), source.encode(), durable=False)
    return PyCodeCache.load(source)


def dump_driver() -> bytes | None:
    """The small C library that Triton builds to talk to the GPU's driver, if it can be found."""
    from triton.runtime import driver

    library = getattr(getattr(driver.active.utils, "load_binary", None), "__self__", None)
    if not (file := getattr(library, "__file__", None)):
        return None
    path = Path(file)
    return f"{path.parent.name}/{path.name}\n".encode() + path.read_bytes()


def load_driver(blob: bytes) -> None:
    """Puts it in Triton's cache. Triton's key names its own folders, so under another path it builds it again."""
    from triton.runtime.cache import FileCacheManager

    place, _, library = blob.partition(b"\n")
    key, name = place.decode().split("/")
    with contextlib.suppress(PermissionError):  # on Windows, where one is loaded from there, and so works
        ensure_content(Path(FileCacheManager(key).cache_dir, name), library)


def pack(kernel: Any, config: Any, cache_key: str) -> bytes:
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

    # Not Triton's own idea of its folder: a worker may have compiled this, and Inductor tells only the worker.
    (index,) = Path(triton_cache_dir(kernel.triton_meta["device"]), cache_key).glob(f"{_GROUP}*")
    settings = {name: value for name, value in vars(config).items() if isinstance(value, (dict, int, type(None)))}
    group = index.name.removeprefix(_GROUP)
    manifest = {"cache_key": cache_key, "group": group, "config": settings, "source": digest(kernel.fn.src)}
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(_MANIFEST, json.dumps(manifest))
        for file in json.loads(index.read_bytes())["child_paths"]:
            archive.writestr(file, (index.parent / file).read_bytes())
    return data.getvalue()


def adopt(kernel: Any, blob: bytes) -> None:
    """Gives an autotuner its one stored configuration and binary, so that it neither compiles nor tunes."""
    from triton import Config

    with zipfile.ZipFile(io.BytesIO(blob)) as archive:
        manifest = json.loads(archive.read(_MANIFEST))
        files = {file: archive.read(file) for file in archive.namelist() if file != _MANIFEST}
    if "source" in manifest and manifest["source"] != digest(kernel.fn.src):
        raise LookupError(f"the stored kernel is not {kernel.fn.__name__}, which would have to be built")
    config = Config({})
    vars(config).update(manifest["config"], found_by_coordesc=True, found_by_combo_autotune=True)
    before = kernel.configs, kernel.compile_results, kernel.launchers
    kernel.configs, kernel.compile_results, kernel.launchers = [config], [], []
    try:
        with _cache_holding(manifest["group"], files), _compiling_refused():
            kernel.precompile(warm_cache_only=True)
    except Exception:
        kernel.configs, kernel.compile_results, kernel.launchers = before  # a later build shares this object
        raise


@contextlib.contextmanager
def _cache_holding(group: str, files: dict[str, bytes]) -> Iterator[None]:
    """Puts the files under the key that Triton asks for in this thread, which need not be the builder's.

    That key has the version of `ptxas`, and torch 2.11 switches to its own copy only in a process that compiles.
    The bucket's key already fixes the GPU, torch and Triton.
    """
    from triton.compiler import compiler

    get_cache_manager, thread = compiler.get_cache_manager, threading.get_ident()

    def filled(key: str) -> Any:
        cache = get_cache_manager(key)
        if threading.get_ident() == thread:
            cache.put_group(group, {file: cache.put(content, file) for file, content in files.items()})
        return cache

    compiler.get_cache_manager = filled
    try:
        yield
    finally:
        compiler.get_cache_manager = get_cache_manager


@contextlib.contextmanager
def _compiling_refused() -> Iterator[None]:
    """Triton calls `make_ir` only when its cache has missed. Other threads may still compile."""
    from triton.compiler import ASTSource

    make_ir, thread = ASTSource.make_ir, threading.get_ident()

    def refuse(source: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            raise LookupError(f"Triton does not accept the stored kernel {source.name}, which would have to be built")
        return make_ir(source, *args, **kwargs)

    ASTSource.make_ir = refuse
    try:
        yield
    finally:
        ASTSource.make_ir = make_ir
