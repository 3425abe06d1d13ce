"""Runs one of Inductor's Triton kernels on CPU tensors, in Triton's interpreter.

`TRITON_INTERPRET` would do that for the whole process, and so keep Triton from compiling and Inductor from loading.
"""

import functools
from unittest import mock

import numpy
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction


def interpret(kernel, args):
    """With the configuration and the grid that its launcher would use."""
    (launcher,) = kernel.launchers
    args, grid = kernel._interpret_args_grid(args, launcher.config)
    function = kernel.fn.fn
    with (
        mock.patch.object(JITFunction, "__call__", _call_helper),
        mock.patch.multiple(function.__globals__["libdevice"], **_LIBDEVICE),
        numpy.errstate(all="ignore"),  # lanes that are masked out compute with anything
    ):
        _interpreted(function)[grid](*args, **launcher.config.kwargs)


_interpreted = functools.cache(interpreter.InterpretedFunction)


def _call_helper(helper, *args, **kwargs):
    scope = interpreter._patch_lang(helper.fn)
    try:
        return _interpreted(helper.fn).rewrite()(*args, **kwargs)
    finally:
        scope.restore()


def _elementwise(function):
    def apply(x):
        data = x.handle.data
        return tl.tensor(interpreter.TensorHandle(function(data).astype(data.dtype), x.handle.dtype), x.type)

    return apply


# The interpreter lacks NVIDIA's library of functions.
_LIBDEVICE = {
    "exp": _elementwise(numpy.exp),
    "tanh": _elementwise(numpy.tanh),
    "rsqrt": _elementwise(lambda x: 1 / numpy.sqrt(x)),
}
