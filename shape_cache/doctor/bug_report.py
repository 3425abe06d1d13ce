"""A report for a bug tracker. No run's record has a prompt, and the user's home folder is taken out."""

from __future__ import annotations

import platform
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ..settings import Settings
from .findings import build_findings

_RUNS = 5
_MODELS = 5
_ANY_HOME = r"(?:[a-z]:)?[\\/]+(?:users|home)[\\/]+[^\\/\n]+?(?=[\\/]|[\s'\",;)]*$)"


def bug_report(versions: str, device: torch.device, runs: Sequence[Any], models: Sequence[Any]) -> str:
    """`versions` are those of Shape Cache and its host. `runs` and `models` are as the routes give them."""
    lines = [f"{versions}, on {platform.platform()}"]
    lines += [f"{finding.subject}: {finding}" for finding in build_findings(device)]
    lines += [line for run in reversed(runs[-_RUNS:]) for line in ("", *_run(run))]
    lines += [line for model in models[:_MODELS] for line in ("", *_model(model))]
    return "\n".join(["```text", *(_without_home(line).replace("```", "'''") for line in lines), "```", ""])


def _run(run: dict[str, Any]) -> Iterator[str]:
    yield f"Job: {run['summary']}"
    yield f"  {', '.join(filter(None, (run['architecture'], run['label'], run['model_hash'], *run['sizes'])))}"
    yield f"  settings: {_changed(run['settings'])}" + "; frozen" * run["frozen"]
    counts = ("compiled_calls", "eager_calls", "timed_calls", "built", "restored", "wait_seconds", "peak_vram_bytes")
    yield f"  {', '.join(f'{name} {run[name]}' for name in counts if run[name] is not None)}"
    yield from (f"  - {reason}" for reason in run["reasons"])


def _model(model: dict[str, Any]) -> Iterator[str]:
    yield f"Model: {model['architecture']}, {model['model_hash']}"
    yield from (f"  {words}" for words in (model["speed_words"], model["saved_words"], *model["problems"]) if words)
    for entry in model["policies"]:
        for bucket in entry["buckets"]:
            facts = bucket["covers"], _changed(entry["policy"]), bucket["unusable"]
            yield f"  - {bucket['region']}: {'; '.join(filter(None, facts))}"


def _changed(settings: dict[str, Any]) -> str:
    usual = asdict(Settings())
    return ", ".join(f"{name} {value}" for name, value in settings.items() if value != usual[name]) or "the defaults"


def _without_home(line: str) -> str:
    """However its separators are written, and also that of another account or drive."""
    own = r"[\\/]+".join(map(re.escape, re.split(r"[\\/]+", str(Path.home()))))
    homes = [rf"{own}(?![\w-])"] if Path.home().name else []
    return re.sub("|".join([*homes, _ANY_HOME]), "~", line, flags=re.IGNORECASE)
