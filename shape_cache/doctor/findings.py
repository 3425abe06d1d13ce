"""What this machine needs in order to build, and the command that supplies it."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import logging
import platform
import re
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from ..buckets.machine import OLDEST_TORCH, minor_version
from ..compiler import toolchain
from ..errors import summary
from ..store.config import read_config
from ..store.remote import Remote, in_thread
from ..util.amounts import count_words
from ..util.process import variable
from .trial import trial_failure

log = logging.getLogger("shape_cache")

_TRITON_DEVICES = ("cuda", "xpu")
# For wheels that do not name theirs.
_TRITON_OF_TORCH: dict[tuple[int, ...], str] = {(2, 9): "3.5", (2, 10): "3.6", (2, 11): "3.6", (2, 14): "3.8"}
_LOW_SPACE = 256 * 2**20


@dataclass(frozen=True)
class Finding:
    subject: str
    text: str
    fix: str | None = None  # None if all is well

    def __str__(self) -> str:
        return f"{self.text}; {self.fix}" if self.fix else self.text


def examine(device: torch.device, store: Path, *, trial: bool = False, more: Sequence[Finding] = ()) -> dict[str, Any]:
    """All findings, as the command's `--json` and the doctor route give them. A `trial` takes some seconds."""
    findings = build_findings(device, is_strict=True)
    if trial and not any(finding.fix for finding in findings):
        findings.append(_trial(device))
    findings += [store_finding(store), *_setting_findings(store), *more]
    healthy = not any(finding.fix for finding in findings)
    return {"device": str(device), "ok": healthy, "findings": list(map(asdict, findings))}


def build_findings(device: torch.device, *, is_strict: bool = False) -> list[Finding]:
    """Everything that a build for this device depends on. Only if `is_strict` does what may still work count."""
    if device.type == "cpu":
        return [_torch(), _cpp_compiler(), _python_headers()]
    if device.type not in _TRITON_DEVICES:
        text = f"Shape Cache cannot build for {device.type} devices"
        return [_torch(), Finding("device", text, "bypass the Compile node on this machine")]
    # Triton compiles one small C module. On Windows it brings a compiler of its own for that.
    compiler = [] if _system() == "Windows" else [_c_compiler()]
    return [_torch(), _gpu(device), _triton(is_strict), *compiler, _python_headers()]


def build_obstacle(device: torch.device) -> str | None:
    """Why no build can work. The first time that it is asked, this is also logged as a warning."""
    return _obstacle(device, toolchain.cpp_compiler_setting())


@functools.cache
def _obstacle(device: torch.device, _compiler_setting: object) -> str | None:
    problems = "; and ".join(str(finding) for finding in build_findings(device) if finding.fix)
    if problems:
        warn_once(problems)
    return problems or None


@functools.cache
def warn_once(obstacle: str) -> None:
    log.warning("Shape Cache cannot build, so jobs without a stored build run uncompiled: %s.", obstacle)


@functools.cache
def store_problem(folder: Path) -> str | None:
    """Why a bucket that is built now may not be kept. Looked at, and logged, once."""
    finding = store_finding(folder)
    if finding.fix:
        log.warning("Shape Cache: the store %s.", finding)
    return f"The store {finding}." if finding.fix else None


def store_finding(folder: Path) -> Finding:
    """Leaves nothing behind, not even the folder."""
    fix = "set SHAPE_CACHE_DIR to a folder that you can write to"
    try:
        nearest = next(place for place in (folder, *folder.parents) if place.exists())
        with tempfile.TemporaryFile(dir=nearest):
            free = shutil.disk_usage(nearest).free
    except (OSError, StopIteration) as error:
        cause = getattr(error, "strerror", None) or "there is no such drive"
        return Finding("store", f"{folder} cannot be written ({cause}), so new builds are lost at a restart", fix)
    if free < _LOW_SPACE:
        return Finding("store", f"{folder} has only {free // 2**20} MiB free", f"free some space, or {fix}")
    buckets = sum(1 for _ in folder.glob("*/*.safetensors"))
    return Finding("store", f"{folder}, {count_words(buckets, 'build')}, {free / 2**30:.0f} GiB free")


def _setting_findings(folder: Path) -> list[Finding]:
    config = read_config(folder)
    if config.remote is None:
        return [Finding("settings", problem.rstrip("."), "correct the setting") for problem in config.problems]
    remote = Remote(config.remote)
    try:
        in_thread(remote.check).result(config.remote.timeout)
    except Exception as error:
        return [Finding("remote", remote.failure(error).rstrip("."), "check its address and credentials")]
    return [Finding("remote", config.remote.shown_url + ", read-only" * config.remote.read_only)]


def _trial(device: torch.device) -> Finding:
    if failure := trial_failure(device):
        return Finding("build", f"a tiny kernel does not work: {failure}", "correct what that message names")
    return Finding("build", "a tiny kernel was built and ran")


def _torch() -> Finding:
    text = f"torch {torch.__version__} on Python {platform.python_version()}"
    if minor_version(torch.__version__) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        fix = f"run {_pip()} --upgrade torch torchvision torchaudio, with the index for your GPU, and restart"
        return Finding("torch", f"{text} is older than {oldest}", fix)
    if obstacle := toolchain.dynamo_obstacle():
        return Finding("torch", f"{text} cannot compile ({obstacle})", "use a Python that this torch supports")
    return Finding("torch", text)


def _cpp_compiler() -> Finding:
    try:
        compiler = toolchain.cpp_compiler()
    except (OSError, RuntimeError):
        install = _install("g++", "gcc-c++", "gcc")
        if named := variable("CXX"):
            return Finding(
                "compiler",
                f"CXX names {named}, which is no working C++ compiler",
                f"correct CXX, or unset it and {install}",
            )
        return Finding("compiler", "no C++ compiler was found", install)
    return Finding("compiler", shutil.which(compiler) or compiler)


def _c_compiler() -> Finding:
    names = [named] if (named := variable("CC")) else ["gcc", "clang"]
    if found := next(filter(None, map(shutil.which, names)), None):
        return Finding("compiler", found)
    return Finding(
        "compiler", f"Triton needs a C compiler, and {' or '.join(names)} was not found", _install("gcc", "gcc", "gcc")
    )


def _python_headers() -> Finding:
    folders = [Path(sysconfig.get_path("include")), Path(sysconfig.get_config_var("INCLUDEPY") or "")]
    found = next((folder for folder in folders if (folder / "Python.h").is_file()), None)
    if found and (_system() != "Windows" or any(Path(sys.base_prefix, "libs").glob("python3*.lib"))):
        return Finding("headers", str(found))
    version = "{}.{}".format(*sys.version_info)
    if _system() == "Windows":  # ComfyUI's portable Python comes without them
        fix = f"copy the folders include and libs from a full Python {version} into {sys.base_prefix}, and restart"
    else:
        fix = _install(f"python{version}-dev", f"python{version}-devel", "python")
    return Finding("headers", f"Python's {'library' if found else 'header'} files are missing", fix)


def _gpu(device: torch.device) -> Finding:
    module = torch.get_device_module(device)
    if not module.is_available() or (device.index or 0) >= module.device_count():
        return Finding(
            "device", f"torch finds no device {device}", "check the driver, and that torch is a build for it"
        )
    name = module.get_device_name(device)
    if device.type == "cuda" and not torch.version.hip and module.get_device_capability(device) < (7, 0):
        return Finding("device", f"{name} is too old for Triton", "bypass the Compile node on this machine")
    return Finding("device", f"{device} ({name})")


def _triton(is_strict: bool) -> Finding:
    name, wanted = _wanted_triton()
    requirement = f'"{name}=={wanted}.*"' if wanted else name
    index = "" if name in ("triton", "triton-windows") else ", with the index that torch came from,"
    fix = f"run {_pip()} {requirement}{index} and restart"
    try:
        import triton
    except Exception as error:  # on Windows a broken install raises OSError and others
        missing = isinstance(error, ModuleNotFoundError) and error.name == "triton"
        return Finding(
            "Triton", "Triton is not installed" if missing else f"Triton does not load ({summary(error)})", fix
        )
    if not toolchain.can_use_triton():
        return Finding("Triton", f"torch cannot use Triton {triton.__version__}", fix)
    if is_strict and wanted and _system() == "Windows" and minor_version(triton.__version__) != minor_version(wanted):
        # There pip does not match the two, and takes the newest.
        return Finding("Triton", f"Triton {triton.__version__} is not the {wanted} that this torch needs", fix)
    return Finding("Triton", f"Triton {triton.__version__}")


def _wanted_triton() -> tuple[str, str | None]:
    """The package, and its version up to the minor, that this torch was made for."""
    name, version = "triton", _TRITON_OF_TORCH.get(minor_version(torch.__version__))
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for requirement in importlib.metadata.requires("torch") or ():
            if found := re.match(r"([\w-]*triton[\w-]*)\W+(\d+\.\d+)", requirement):
                name, version = found[1], found[2]
    return "triton-windows" if _system() == "Windows" else name, version


def _install(apt: str, dnf: str, pacman: str) -> str:
    if _system() == "Windows":
        workload = "--passive --add Microsoft.VisualStudio.Workload.VCTools --includeRecommended"
        tools = f'Microsoft.VisualStudio.2022.BuildTools --override "{workload}"'
        return f"run winget install {tools} and restart from its x64 Native Tools prompt"
    if _system() == "Darwin":
        return "run xcode-select --install and restart"
    commands = {"dnf": f"dnf install {dnf}", "pacman": f"pacman -S {pacman}"}
    command = next((text for manager, text in commands.items() if shutil.which(manager)), f"apt install {apt}")
    return f"run sudo {command} and restart"


def _pip() -> str:
    """With this very Python: ComfyUI's portable one is not on the path."""
    return f'"{sys.executable}" -m pip install' if " " in sys.executable else f"{sys.executable} -m pip install"


def _system() -> str:
    return platform.system()
