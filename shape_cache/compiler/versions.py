"""What differs between torch versions."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

# An unbacked size needs an upper bound, or comparisons with a limit cannot be decided.
MAX_UNBACKED_BATCH = 2**16
# Inductor 2.11 fails when it is told to keep strides such as the sum of two token counts.
ORDERS_SYMBOLIC_STRIDES = torch.__version__ >= "2.14"
# Dynamo 2.11 takes a method that is bound to one module, with all that it closes over, for a constant.
GUARDS_BOUND_METHODS = torch.__version__ >= "2.13"


def unbacked_obstacle(batch: int) -> str | None:
    """Why this batch cannot be an unbacked symbol, if it cannot."""
    if not _can_bound_unbacked():
        return f"torch {torch.__version__} cannot make one build for every batch size"
    if not 1 <= batch <= MAX_UNBACKED_BATCH:
        return f"one build covers batches of 1 to {MAX_UNBACKED_BATCH}"
    return None


def mark_unbacked_batch(tensor: torch.Tensor, dimension: int, factor: int) -> None:
    bounds = {"min": factor, "max": factor * MAX_UNBACKED_BATCH}
    name = "batch" if factor == 1 else f"{factor} batches"
    torch._dynamo.decorators.mark_unbacked(
        tensor, dimension, hint_override=tensor.shape[dimension], shape_id=name, **bounds
    )


@functools.cache
def _can_bound_unbacked() -> bool:
    parameters = inspect.signature(torch._dynamo.decorators.mark_unbacked).parameters
    return {"hint_override", "shape_id", "min", "max"} <= set(parameters)


def guard_parts(guard: Any) -> tuple[str, Any, dict[str, Any]]:
    """The kind, the source and the options of one of Dynamo's guards."""
    from torch._dynamo.source import AttrSource, NNModuleSource

    kind, source, options = guard.create_fn_name(), guard.originating_source, getattr(guard.create_fn, "keywords", {})
    if kind == "HASATTR" and "attr" not in options:  # torch 2.11 puts this guard on the attribute, not on its owner
        attribute = source.base if isinstance(source, NNModuleSource) else source
        if isinstance(attribute, AttrSource):
            return kind, attribute.base, {"attr": attribute.member}
    return kind, source, options


def matmul_precision(device: torch.device) -> str:
    backend = getattr(torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn, "matmul", None)
    # From torch 2.9 the older getter raises once the newer setter has been used.
    precision = getattr(backend, "fp32_precision", None) or torch.get_float32_matmul_precision()
    return "ieee" if precision in ("none", "highest") else str(precision)


def set_matmul_precision(device: torch.device, precision: str) -> None:
    """For a worker, which is the pack's own process."""
    if matmul_precision(device) != precision:
        backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
        backend.matmul.fp32_precision = precision


@contextlib.contextmanager
def keeping_roundings() -> Iterator[None]:
    """Inductor 2.11 drops a cast to 16 bits and back, both as a pattern and in its C++ code. 2.9 fails on one."""
    if torch.__version__ >= "2.14":
        yield
        return
    from torch._inductor import config
    from torch._inductor.codegen.cpp import CppKernel, CppVecOverrides

    kernel: Any = CppKernel
    remember, kernel.cache_dtype_convert = kernel.cache_dtype_convert, lambda *_: None
    vectors: Any = CppVecOverrides
    cast = vectors.to_dtype
    lenient = functools.wraps(cast)(lambda x, dtype, src_dtype=None, *_, **__: cast(x, dtype, src_dtype))
    vectors.to_dtype = staticmethod(lenient)
    try:
        with config.patch(pattern_matcher=False):
            yield
    finally:
        kernel.cache_dtype_convert, vectors.to_dtype = remember, staticmethod(cast)


def cache_folder(name: str) -> Path:
    """The platform's, for a WebUI, which has no platformdirs. Torch has a copy of its forerunner."""
    from torch._appdirs import user_cache_dir

    return Path(user_cache_dir(name, appauthor=False))


def patched(config: Any, **settings: Any) -> contextlib.AbstractContextManager[Any]:
    """`config.patch`, leaving out the settings that this torch does not have."""
    context: contextlib.AbstractContextManager[Any] = config.patch(
        {name: value for name, value in settings.items() if hasattr(config, name)}
    )
    return context
