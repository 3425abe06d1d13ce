"""The wheel, a git install, the demo, and the rules for what imports what."""

import ast
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys

import pytest
from packaging.requirements import Requirement
from support import ROOT, packing
from support.speed import USUAL_COMPILER
from support.versions import BACKED

import shape_cache
from shape_cache.cli import main


def pip_install(source, target):
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", target, source]
    subprocess.run(command, check=True, capture_output=True)
    return target


def run(target, *command):
    """Outside the checkout, and with `target` ahead of it on the path."""
    environment = {**os.environ, "PYTHONPATH": str(target), "TORCHINDUCTOR_VEC_ISA_OK": "", **USUAL_COMPILER}
    environment.pop("MKL_NUM_THREADS")
    done = subprocess.run(command, cwd=target.parent, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "CUDA" not in done.stderr
    return done.stdout


def command_in(target):
    return shutil.which("shape-cache", path=target / "bin")


@pytest.fixture(scope="module")
def installs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installs")
    clone = packing.clone(folder / "clone")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=clone, check=True, capture_output=True)
    return {
        "wheel": pip_install(next(clone.glob("dist/*.whl")), folder / "wheel"),
        "git": pip_install(f"git+{clone.as_uri()}", folder / "git"),
    }


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_gives_the_command_and_one_top_level_package(installs, source):
    target = installs[source]
    version = shape_cache.__version__
    assert {path.name for path in target.iterdir()} == {"bin", "shape_cache", f"shape_cache-{version}.dist-info"}
    assert {path.relative_to(target) for path in target.glob("shape_cache/**/*.py")} == {
        path.relative_to(ROOT) for path in ROOT.glob("shape_cache/**/*.py")
    }
    assert run(target, command_in(target), "--version") == f"shape-cache {version}\n"
    where = run(
        target, sys.executable, "-c", "import shape_cache, sys; print(shape_cache.__file__, 'torch' in sys.modules)"
    )
    assert where == f"{target / 'shape_cache' / '__init__.py'} False\n"


@pytest.mark.vectorised
def test_the_demo_builds_once_freezes_and_restores(installs):
    output = run(installs["wheel"], command_in(installs["wheel"]), "demo")
    rows = [line.split()[-7:] for line in output.splitlines() if re.match(r" +\d+x\d+", line)]
    first = ["2 0 6 0", "0 0 6 0", f"{2 * BACKED} 0 6 0", "0 0 6 0", "0 0 6 0", "0 0 0 6"]
    assert [" ".join(row[:4]) for row in rows] == [*first, "0 2 6 0", f"0 {2 * BACKED} 6 0"]
    assert all(float(row[-1]) < 1e-4 for row in rows)
    assert "the model is frozen, and autocast changed" in output


@pytest.mark.parametrize("extra", ["", "remote", "s3"])
def test_pip_is_asked_for_nothing_that_leads_to_torch_or_to_the_demos_packages(installs, extra):
    def needed(distribution, extra=""):
        requirements = map(Requirement, distribution.requires or ())
        return {item.name for item in requirements if not item.marker or item.marker.evaluate({"extra": extra})}

    (wheel,) = importlib.metadata.distributions(path=[str(installs["wheel"])])
    found, pending = set(), needed(wheel, extra)
    while pending:
        found |= pending
        pending = {name for known in pending for name in needed(importlib.metadata.distribution(known))} - found
    assert ("safetensors" in found, [name for name in found if re.search("torch|triton|diffusers", name)]) == (True, [])
    assert {"torch", "diffusers"} <= needed(wheel, "demo")


@pytest.mark.parametrize(("command", "words"), [("demo", 'run: pip install ".[demo]"'), ("doctor", "has no torch")])
def test_without_torch_a_command_that_needs_it_says_what_to_do(monkeypatch, capsys, command, words):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert (main([command]), words in "".join(capsys.readouterr())) == (1, True)


def test_requirements_cannot_replace_torch_or_triton():
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    assert [line for line in lines if line and not line.startswith("#")] == [
        "safetensors>=0.4.2"
    ]  # it has no dependencies


def imports(folder):
    """The modules that a folder imports by absolute name."""
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (name.name for name in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module


def test_the_engine_imports_no_host_and_the_pack_only_imports_itself_relatively():
    engine = {name.split(".")[0] for name in imports(ROOT / "shape_cache")} - sys.stdlib_module_names
    assert engine == {
        "diffusers",
        "filelock",
        "fsspec",
        "numpy",
        "packaging",
        "platformdirs",
        "safetensors",
        "sympy",
        "torch",
        "tqdm",
        "triton",
    }
    own = [name for name in imports(ROOT / "nodes") if name.startswith(("shape_cache", "nodes"))]
    assert own == ["nodes"]  # which is ComfyUI's, for its list of packs


def test_torchs_private_api_is_used_in_one_package():
    files = [*ROOT.glob("shape_cache/**/*.py"), *ROOT.glob("nodes/**/*.py"), *ROOT.glob("shape_cache_webui/*.py")]
    users = {
        path.relative_to(ROOT).parts[1]
        for path in files
        if re.search(r"\btorch\._[a-zA-Z]", path.read_text(encoding="utf-8"))
    }
    assert users == {"compiler"}


@pytest.mark.parametrize("name", ["image", "video"])
def test_a_template_says_that_its_model_is_built_in_the_background(name):
    text = (ROOT / "example_workflows" / f"Shape Cache {name}.json").read_text(encoding="utf-8")
    assert ("built in the background" in text, "wait" in text) == (True, False)
