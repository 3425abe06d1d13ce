"""A built C++ kernel as bytes: the extension module that Inductor compiled."""

from __future__ import annotations

import functools
import hashlib
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from typing import Any

import torch

from ...util.files import ensure_content
from ...util.process import announce_data_pointer
from ..scratch import own_folder


def dump(kernel: Any) -> bytes:
    return _content(kernel.__self__.__file__)


@functools.cache
def _content(file: str) -> bytes:
    """Inductor gives an equal kernel of a later graph the library that it has loaded, whose file may be gone."""
    return Path(file).read_bytes()


def load(blob: bytes) -> Any:
    """Without Inductor's own loader, whose import takes longer than all the rest of a restore."""
    name = "k" + hashlib.sha256(blob).hexdigest()[:24]
    path = own_folder() / (name + (".pyd" if blob.startswith(b"MZ") else ".so"))  # only a file can be loaded
    ensure_content(path, blob)
    guards: Any = torch._C._dynamo.guards
    announce_data_pointer(guards._torchinductor_pyobject_tensor_data_ptr)
    loader = ExtensionFileLoader(f"{name}.kernel", str(path))
    library = loader.create_module(ModuleSpec(loader.name, loader, origin=str(path)))
    loader.exec_module(library)
    return library.kernel
