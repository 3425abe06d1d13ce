"""A built C++ kernel as bytes: the extension module that Inductor compiled."""

from __future__ import annotations

import hashlib
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from typing import Any

import torch

from ..files import ensure_content
from ..process import announce_data_pointer
from .scratch import own_folder, shared_folder


def dump(kernel: Any) -> bytes:
    return Path(kernel.__self__.__file__).read_bytes()


def load(blob: bytes) -> Any:
    """Without Inductor's own loader, whose import takes longer than all the rest of a restore."""
    name = "k" + hashlib.sha256(blob).hexdigest()[:24]
    file = name + (".pyd" if blob.startswith(b"MZ") else ".so")  # a library is loaded only from a file
    try:
        ensure_content(path := shared_folder() / file, blob)
    except OSError:
        ensure_content(path := own_folder() / file, blob)
    guards: Any = torch._C._dynamo.guards
    announce_data_pointer(guards._torchinductor_pyobject_tensor_data_ptr)
    loader = ExtensionFileLoader(f"{name}.kernel", str(path))
    library = loader.create_module(ModuleSpec(loader.name, loader, origin=str(path)))
    loader.exec_module(library)
    return library.kernel
