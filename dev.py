"""Sets up `.venv` in this folder, then runs the demo, the tests, the checks or the benchmark in it.

usage: python dev.py demo | install | test [pytest arguments] | check | benchmark [NAME] [arguments] | gpu [PART ...]
       python dev.py torch [VERSION ...] [-- pytest arguments] | census [NETWORK ...] [--inductor]
       python dev.py webui FOLDER ... [-- pytest arguments]

The benchmarks are steps, pipeline, traffic and peers, which all run by default, and library, costs, families, parts,
errors, rounding, store, interruptions and webui. `gpu` runs the GPU tests and the full-size benchmarks with this
Python, and installs nothing. `torch` runs the core tests on older versions of torch, each in its own environment under
`.tools`. `census` tells how much of each of ComfyUI's networks is compiled. `webui` runs the extension's tests in
installs of Forge Neo, SD.Next and Forge.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).absolute().parent
KEPT = Path(os.environ.get("DEV_CACHE") or ROOT)  # CI keeps what it installs from one checkout to the next
VENV = KEPT / ".venv"
BIN = "Scripts" if os.name == "nt" else "bin"
SOURCES = ("__init__.py", "nodes", "shape_cache", "command.py", "dev.py", "doctor.py")
WEBUI_SOURCES = ("scripts", "shape_cache_webui")
MAIN_BENCHMARKS = ("steps", "pipeline", "traffic", "peers")
BENCHMARKS = (
    *MAIN_BENCHMARKS,
    "library",
    "costs",
    "families",
    "parts",
    "errors",
    "rounding",
    "store",
    "interruptions",
    "webui",
)
OLDER_TORCH = ("2.9", "2.11", "2.13")
CORE_TESTS = (
    *("tests/engine", "--ignore=tests/engine/hosts/diffusers"),
    *(f"tests/nodes/test_{name}.py" for name in ("node", "patches", "weights")),
)
# Hundreds of megabytes of media, which a server starts without.
UNNEEDED = ("comfyui-workflow-templates", "comfyui-embedded-docs")


def run(program: str, *arguments: str, folder: Path = ROOT, environment: Path = VENV) -> None:
    if status := subprocess.run([environment / BIN / program, *arguments], cwd=folder, check=False).returncode:
        sys.exit(status)


def install(*requirements: str, environment: Path = VENV) -> None:
    done, needs = environment / "installed.txt", f"{requirements}\n{(ROOT / 'pyproject.toml').read_text('utf-8')}"
    checkout, _, met = (done.read_text("utf-8") if done.exists() else "").partition("\n")
    if (checkout, met) == (str(ROOT), needs):
        return
    if not shutil.which("pip", path=environment / BIN):
        venv.create(environment, with_pip=True, upgrade_deps=True)  # a new pip takes a third less time
    print(f"Installing into {environment}; the first time, torch takes a few minutes.", flush=True)
    wanted = ("--no-deps", "--editable", ".") if met == needs else ("--editable", *requirements)
    options = ("--quiet", "--no-compile")  # Python compiles the few modules that it imports
    run("python", "-m", "pip", "install", *options, *wanted, environment=environment)
    done.write_text(f"{ROOT}\n{needs}", "utf-8")


def test_on_torch(version: str, arguments: list[str]) -> None:
    environment = ROOT / ".tools" / f"torch-{version}"
    # pip does not match the two by itself. torchaudio 2.11.0 serves every later torch.
    audio = f"torchaudio=={version}.*" if tuple(map(int, version.split("."))) < (2, 11) else "torchaudio==2.11.0"
    install(".[dev]", f"torch=={version}.*", audio, *host_requirements(), environment=environment)
    run("pytest", "--numprocesses=2", *(arguments or CORE_TESTS), environment=environment)


def host_requirements() -> list[str]:
    """The tests start an existing ComfyUI with this environment's Python, so its packages are needed here."""
    sys.path.insert(0, str(ROOT / "tests"))
    from support.hosts import find_comfyui

    comfyui = find_comfyui()
    lines = (comfyui / "requirements.txt").read_text(encoding="utf-8").splitlines() if comfyui else []
    return [name for line in lines if (name := line.partition("#")[0].strip()) and not name.startswith(UNNEEDED)]


def check() -> None:
    run("ruff", "check", ".")
    run("ruff", "format", "--check", ".")
    # The pack is a package named after its folder, and mypy takes no name with a hyphen.
    with tempfile.TemporaryDirectory() as folder:
        pack = Path(folder) / "pack"
        pack.mkdir()
        for source in SOURCES:
            (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(ROOT / source, pack / source)
        options = ("--config-file", str(ROOT / "pyproject.toml"), "--cache-dir", str(KEPT / ".mypy_cache"))
        run("lint-imports", str(ROOT / "pyproject.toml"), "--no-cache", "--no-logo", folder=pack.parent)
        run("mypy", *options, "pack", folder=pack.parent)
        # A WebUI has the same folders as top-level packages.
        (pack / "__init__.py").unlink()
        for source in WEBUI_SOURCES:
            shutil.copytree(ROOT / source, pack / source)
        run("mypy", *options, *WEBUI_SOURCES, folder=pack)


def main() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036 (this runs before pip can say so)
        sys.exit("Shape Cache needs Python 3.10 or newer.")
    command, *arguments = sys.argv[1:] or [""]
    end = arguments.index("--") if "--" in arguments else len(arguments)
    if command in ("install", "test", "check", "benchmark", "census", "webui"):
        install(".[dev]", *host_requirements())
    if command == "demo":
        install(".[demo]")
        run("shape-cache", "demo", *arguments)
    elif command == "test":
        run("pytest", "--numprocesses=2", *arguments)  # a build keeps little more than one core busy
    elif command == "check":
        check()
    elif command == "benchmark":
        named = [arguments.pop(0)] if arguments and arguments[0] in BENCHMARKS else []
        for name in named or (["peers"] if arguments else MAIN_BENCHMARKS):
            run("python", f"benchmarks/{name}.py", *arguments)
    elif command == "census":
        run("python", "-m", "census", *arguments, folder=ROOT / "tests")
    elif command == "webui" and end:
        os.environ["WEBUI_PATH"] = os.pathsep.join(map(os.path.abspath, arguments[:end]))
        run("pytest", "--numprocesses=2", "tests/webui", *arguments[end + 1 :])
    elif command == "torch":
        for version in arguments[:end] or OLDER_TORCH:
            test_on_torch(version, arguments[end + 1 :])
    elif command == "gpu":
        sys.exit(
            subprocess.run([sys.executable, ROOT / "benchmarks" / "on_gpu.py", *arguments], check=False).returncode
        )
    elif command != "install":
        sys.exit(__doc__)


if __name__ == "__main__":
    main()
