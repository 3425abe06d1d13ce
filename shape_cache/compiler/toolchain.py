"""Asks torch which of its compilers it can use."""

from __future__ import annotations

import torch

from ..errors import summary


def dynamo_obstacle() -> str | None:
    try:
        torch._dynamo.eval_frame.check_if_dynamo_supported()
    except RuntimeError as error:
        return summary(error)
    return None


def cpp_compiler_setting() -> object:
    from torch._inductor import config

    return str(config.cpp.cxx)


def cpp_compiler() -> str:
    """The compiler that Inductor would run. Raises OSError or RuntimeError if there is none."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    return str(get_cpp_compiler())


def can_use_triton() -> bool:
    from torch.utils._triton import has_triton_package

    return bool(has_triton_package())
