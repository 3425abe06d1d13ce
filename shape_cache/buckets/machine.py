"""What can be told of this install without importing torch."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import importlib.util
import platform
import re
import sys
import sysconfig
from pathlib import Path

from packaging.version import Version

from ..util.digest import digest
from .header import Key, key_changes

OLDEST_TORCH = (2, 9)
# Kernels are built for the CPU at hand. Only instruction sets count: the other flags (mitigations,
# virtualisation) differ between equal machines.
_INSTRUCTION_SETS = (
    *("sse", "ssse", "avx", "amx", "fma", "f16c", "bmi", "abm", "popcnt", "movbe", "adx", "gfni"),
    *("asimd", "sve", "sme", "bf16", "i8mm", "fphp", "atomics"),
)


def interpreter() -> Key:
    return {
        "Python": f"{sys.version_info.major}.{sys.version_info.minor}{getattr(sys, 'abiflags', '')}",
        "platform": " ".join((sysconfig.get_platform(), *platform.libc_ver())).strip(),
    }


@functools.cache
def instruction_sets() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        flags = next(line for line in lines if line.startswith(("flags", "Features"))).split()
        features = sorted(flag for flag in flags if flag.startswith(_INSTRUCTION_SETS))
    except (OSError, StopIteration):
        features = [platform.processor()]
    return digest(features)[:8]


def minor_version(version: str) -> tuple[int, ...]:
    return Version(version).release[:2]


def package_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def visible_changes(key: Key) -> list[str]:
    """How this install differs from a bucket's. The GPU and the blocks' code do not show."""
    built = dict(key)
    if found := re.search(r"instruction sets (\w+)", key.get("device", "")):
        built["the CPU's instruction sets"] = found[1]
    here = {name: value for name, value in _visible().items() if name in built}
    return key_changes({name: built[name] for name in here}, here)


@functools.cache
def _visible() -> Key:
    versions = {
        "torch": _declared_version("torch", "version.py"),
        "Triton": _declared_version("triton", "__init__.py"),
        "comfy-kitchen": package_version("comfy-kitchen"),
    }
    known = {name: version or "not installed" for name, version in versions.items()}
    return {**known, **interpreter(), "the CPU's instruction sets": instruction_sets()}


def _declared_version(package: str, file: str) -> str | None:
    """Its `__version__`, which has a suffix for the build that its metadata may lack."""
    spec = importlib.util.find_spec(package)
    with contextlib.suppress(OSError):
        text = Path(spec.origin).with_name(file).read_text(encoding="utf-8") if spec and spec.origin else ""
        if found := re.search(r"""^__version__ = ['"](.+)['"]""", text, re.MULTILINE):
            return found[1]
    return None
