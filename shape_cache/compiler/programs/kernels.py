"""The two things that a generated module can get as its `async_compile`: Inductor's, or a bucket's."""

from __future__ import annotations

from typing import Any

from ...store import Blobs
from ...util.digest import digest
from ..devices import pointed_at
from . import cpp_kernels, triton_kernels

_TRITON_DRIVER = "triton/driver"


class BuiltKernels:
    """Passes each request to Inductor and remembers the kernel, in order to store it."""

    def __init__(self) -> None:
        from torch._inductor.async_compile import AsyncCompile

        self._inductor: Any = AsyncCompile()
        self._kernels: dict[str, Any] = {}
        self._blobs: Blobs | None = None

    def cpp_pybinding(self, argtypes: list[str], source: str) -> Any:
        return self._keep(_cpp_name(argtypes, source), self._inductor.cpp_pybinding(argtypes, source))

    def triton(self, name: str, source: str, device_str: str = "cuda") -> Any:
        return self._keep(_triton_name(name, source), self._inductor.triton(name, source, device_str))

    def wait(self, scope: dict[str, Any]) -> None:
        """Every kernel is ready when it is returned."""

    def blobs(self) -> Blobs:
        """They are read once, from the build's own folder."""
        if self._blobs is not None:
            return self._blobs
        blobs = {
            name: (cpp_kernels if name.startswith("cpp/") else triton_kernels).dump(kernel)
            for name, kernel in self._kernels.items()
        }
        if any(name.startswith("triton/") for name in blobs) and (driver := triton_kernels.dump_driver()):
            blobs[_TRITON_DRIVER] = driver
        self._blobs = blobs
        return blobs

    def _keep(self, name: str, kernel: Any) -> Any:
        self._kernels[name] = kernel.result() if hasattr(kernel, "result") else kernel
        return self._kernels[name]


class StoredKernels:
    """Answers each request from a bucket's blobs. This is what makes a restore unable to build."""

    def __init__(self, blobs: Blobs) -> None:
        self._blobs = {name: blob for name, blob in blobs.items() if "/" in name}
        if _TRITON_DRIVER in blobs:
            triton_kernels.load_driver(blobs[_TRITON_DRIVER])

    def cpp_pybinding(self, argtypes: list[str], source: str) -> Any:
        return cpp_kernels.load(self._blob(_cpp_name(argtypes, source)))

    def triton(self, name: str, source: str, device_str: str = "cuda") -> Any:
        return triton_kernels.load(name, source, self._blob(_triton_name(name, source)))

    def wait(self, scope: dict[str, Any]) -> None:
        """Every kernel is ready when it is returned."""

    def blobs(self) -> Blobs:
        return self._blobs

    def _blob(self, name: str) -> bytes:
        if name not in self._blobs:
            raise LookupError(f"it lacks the kernel {name}, which would have to be built")
        return self._blobs[name]


def _cpp_name(argtypes: list[str], source: str) -> str:
    return f"cpp/{digest([argtypes, source])}"


def _triton_name(name: str, source: str) -> str:
    return f"triton/{digest([name, pointed_at(source, 0)])}"
