"""A built C++ kernel as bytes: the extension module that Inductor compiled."""

from __future__ import annotations

import hashlib
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from typing import Any

import torch

from ..files import write_atomically
from ..process import announce_data_pointer


def dump(kernel: Any) -> bytes:
    return Path(kernel.__self__.__file__).read_bytes()


def load(blob: bytes) -> Any:
    """Without Inductor's own loader, whose import takes longer than all the rest of a restore."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    # A library is loaded from a file. Inductor's folder is where users already allow that.
    name = "k" + hashlib.sha256(blob).hexdigest()[:24]
    path = Path(cache_dir()) / "shape_cache" / (name + (".pyd" if blob.startswith(b"MZ") else ".so"))
    if not path.is_file() or path.read_bytes() != blob:
        write_atomically(path, blob, durable=False)
    guards: Any = torch._C._dynamo.guards
    announce_data_pointer(guards._torchinductor_pyobject_tensor_data_ptr)
    loader = ExtensionFileLoader(f"{name}.kernel", str(path))
    library = loader.create_module(ModuleSpec(loader.name, loader, origin=str(path)))
    loader.exec_module(library)
    return library.kernel
