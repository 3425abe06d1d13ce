"""What a build of C++ kernels needs, so that it works in any folder and serves any number of threads."""

from __future__ import annotations

import contextlib
import logging
import re
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ..isolation import wrapped
from ..scratch import own_folder, try_instruction_sets


@contextlib.contextmanager
def portable_cpp() -> Iterator[None]:
    from torch._inductor import codecache, config, cpp_builder
    from torch._inductor.codegen.cpp import CppKernel

    def as_for_known_threads(decide: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Else the smallest loop would wake all threads."""
        with config.patch({"cpp.dynamic_threads": False}):
            return decide(*args, **kwargs)

    _import_quietly()
    # A machine with one thread pays for each parallel loop and gains nothing, so it splits only what torch's own do.
    for_others = {"cpp.threads": 2, "cpp.min_chunk_size": 2**14} if torch.get_num_threads() == 1 else {}
    with (
        config.patch({"cpp.dynamic_threads": True, **for_others}),
        wrapped(CppKernel, "decide_parallel_depth", as_for_known_threads),
        wrapped(cpp_builder, "_run_compile_cmd", _with_quoted_folders, everywhere=True),  # a pool runs the compiler
        wrapped(cpp_builder, "_get_openmp_args", _fit_for_clang, everywhere=True),
        # It reads all of Triton to name a cache, which is in vain where Triton has no device.
        wrapped(codecache, "triton_key", lambda read: read() if torch.accelerator.is_available() else None),
    ):
        try_instruction_sets()
        yield


def _import_quietly() -> None:
    """Inductor needs this module for C++ too. Where there is no GPU, its import warns that there is none."""
    logger, is_error = logging.getLogger("torch.utils.cpp_extension"), lambda record: record.levelno >= logging.ERROR
    logger.addFilter(is_error)
    try:
        from torch.utils import cpp_extension  # noqa: F401
    finally:
        logger.removeFilter(is_error)


def _fit_for_clang(get: Callable[[str], tuple[list[str], ...]], compiler: str) -> tuple[list[str], ...]:
    from torch._inductor.cpp_builder import _is_clang

    if sys.platform == "win32" or not _is_clang(compiler):
        return get(compiler)
    # Clang's threads are those of its own library. GCC's takes each for thread 0, so a sum would lose their parts.
    flags, *others = ([item for item in items if item != "gomp"] for items in get(compiler))
    # It refuses a precompiled header for good once the files in it have new dates, unless it is told to read them.
    # Even then it forgets their `#pragma once`, which torch's have, so each install of torch gets a header of its own.
    installed = Path(torch.__file__).stat().st_mtime_ns
    return [*flags, "fpch-validate-input-files-content", f"DTORCH_INSTALLED_AT={installed}"], *others


def _with_quoted_folders(run: Callable[..., None], command: str, *args: Any, **kwargs: Any) -> None:
    """Inductor splits its command as a shell would, but does not quote the files that it has made itself."""
    folders = "|".join(re.escape(folder.as_posix()) for folder in (own_folder(), Path(tempfile.gettempdir())))
    run(re.sub(f"""(?<!['"])(?:{folders})""", lambda found: shlex.quote(found[0]), command), *args, **kwargs)
