"""The pack as others get it: a git clone, and the registry's archive."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from . import ROOT

_QUIET = ("DO_NOT_TRACK", "COMFY_CLI_NO_REMOTE_REFRESH", "COMFY_NO_UPDATE_CHECK", "COMFY_KNOWLEDGE_DISABLE")


def clone(folder):
    """The working tree, as a repository with one commit."""
    caches = shutil.ignore_patterns(".git", ".venv", ".tools", ".*_cache", "__pycache__")
    shutil.copytree(ROOT, folder, ignore=caches)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "-m", "test"]):
        subprocess.run(git + step, cwd=folder, check=True, capture_output=True)
    return folder


def comfy(folder, *arguments):
    """Runs comfy-cli in `folder`, with a home of its own beside it and without a word to any other host."""
    home = str(folder.parent)
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= dict.fromkeys((*_QUIET, "COMFY_NO_WATCH"), "1") | {"COMFY_WHERE": "local"}
    environment |= dict.fromkeys(("HOME", "USERPROFILE", "LOCALAPPDATA", "XDG_CONFIG_HOME", "XDG_CACHE_HOME"), home)
    command = [shutil.which("comfy", path=Path(sys.executable).parent), "--skip-prompt", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def registry_archive(folder):
    comfy(clone(folder / "clone"), "node", "pack")
    return folder / "clone" / "node.zip"
