"""A built C++ kernel as bytes: the extension module that Inductor compiled."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

from ..files import write_atomically


def dump(kernel: Any) -> bytes:
    return Path(kernel.__self__.__file__).read_bytes()


def load(blob: bytes) -> Any:
    from torch._inductor.codecache import CppPythonBindingsCodeCache
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    # A library is loaded from a file. Inductor's folder is where users already allow that.
    name = "k" + hashlib.sha256(blob).hexdigest()[:24]
    path = Path(cache_dir()) / "shape_cache" / (name + (".pyd" if blob.startswith(b"MZ") else ".so"))
    if not path.is_file() or path.read_bytes() != blob:
        write_atomically(path, blob, durable=False)
    library: Any = CppPythonBindingsCodeCache._load_library(str(path), name)
    return library.kernel
