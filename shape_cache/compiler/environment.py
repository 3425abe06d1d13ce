"""The ingredients of a bucket's key that come from the machine and from torch's state."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..buckets.header import STATE_INGREDIENTS, Key
from ..buckets.machine import instruction_sets, interpreter
from .devices import portable
from .versions import matmul_precision


class Ambient(NamedTuple):
    """Torch's state at a call, as far as it changes the generated code."""

    device: torch.device
    threads: int
    autocast: torch.dtype | None
    default_dtype: torch.dtype
    matmul_precision: str
    deterministic: bool

    @classmethod
    def now(cls, device: torch.device) -> Ambient:
        cast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
        return cls(
            device,
            torch.get_num_threads(),
            torch.get_autocast_dtype(device.type) if cast else None,
            torch.get_default_dtype(),
            matmul_precision(device),
            torch.are_deterministic_algorithms_enabled(),
        )

    @contextlib.contextmanager
    def entered(self, inference: bool) -> Iterator[None]:
        """What of it belongs to a thread, for a build that is made outside the call."""
        is_gpu = self.device.type in ("cuda", "xpu")
        with (
            torch.get_device_module(self.device).device(self.device) if is_gpu else contextlib.nullcontext(),
            torch.autocast(self.device.type, self.autocast) if self.autocast else contextlib.nullcontext(),
            torch.inference_mode(inference),
        ):
            yield

    def machine(self) -> Key:
        """What belongs to the install. A model with no bucket for it has to warm up afresh."""
        key = {"torch": str(torch.__version__), **interpreter()}
        if self.device.type == "cpu":
            return {**key, "device": _cpu()}
        return {**key, "device": _accelerator(self.device), "Triton": _triton()}

    def state(self) -> Key:
        """What a job may change from call to call."""
        values = (
            str(self.autocast or "off").removeprefix("torch."),
            str(self.default_dtype).removeprefix("torch."),
            self.matmul_precision,
            "on" if self.deterministic else "off",
        )
        return dict(zip(STATE_INGREDIENTS, values, strict=True))


def for_threads(key: Key, threads: int) -> Key:
    """The key of a stored CPU bucket whose kernels have their number of threads written in."""
    return {**key, "thread count": str(threads)}


@functools.cache
def _cpu() -> str:
    return f"cpu ({torch.backends.cpu.get_cpu_capability()}, instruction sets {instruction_sets()})"


@functools.cache
def _accelerator(device: torch.device) -> str:
    name = getattr(getattr(torch, device.type, None), "get_device_name", None)
    return f"{portable(device)} ({name(device)})" if name else str(portable(device))


@functools.cache
def _triton() -> str:
    try:
        import triton
    except ImportError:
        return "not installed"
    return str(triton.__version__)
