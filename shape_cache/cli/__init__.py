"""The `shape-cache` command."""

from __future__ import annotations

import argparse
import importlib.util
import json
import sys
from collections.abc import Sequence

from .. import __version__
from ..buckets.machine import OLDEST_TORCH, minor_version
from . import warm
from .console import chosen_store
from .store_commands import add_store_commands

_ABOUT = "torch.compile for diffusion models, built once. A bucket is one stored build, of one kind of block."


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="shape-cache", description=_ABOUT)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    about = "build, freeze and restore a small random-weight Flux; needs no ComfyUI and no download"
    commands.add_parser("demo", help=about, description=about).set_defaults(command=_demo)

    about = "check that this machine can build and keep its builds; exits with 1 if it cannot"
    doctor = commands.add_parser("doctor", help=about, description=about)
    doctor.add_argument("--device", type=_device, help="such as cpu or cuda:1; by default the GPU, if there is one")
    doctor.add_argument("--store", metavar="FOLDER", help="by default the one that Shape Cache would use")
    doctor.add_argument("--json", action="store_true", help="print the findings as JSON")
    doctor.set_defaults(command=_doctor)

    about = "build what a list of sizes needs in a running ComfyUI; exits with 1 if an entry is not covered"
    warming = commands.add_parser("warm", help=about, description=about)
    warm.add_arguments(warming)
    warming.set_defaults(command=warm.main)

    add_store_commands(commands)

    arguments = parser.parse_args(argv)
    status: int = arguments.command(arguments)
    return status


def _demo(_: argparse.Namespace) -> int:
    if missing := [name for name in ("torch", "diffusers") if not importlib.util.find_spec(name)]:
        print(
            f'The demo needs {" and ".join(missing)}. In the project\'s folder, run: pip install ".[demo]"',
            file=sys.stderr,
        )
        return 1
    from . import demo

    return demo.main()


def _doctor(arguments: argparse.Namespace) -> int:
    if not importlib.util.find_spec("torch"):
        print("This Python has no torch. Run the doctor with the Python of ComfyUI, or of your own program.")
        return 1
    import torch

    try:
        from ..doctor import findings as doctor
    except (AttributeError, ImportError):  # as under the torch that Forge installs
        if minor_version(torch.__version__) >= OLDEST_TORCH:
            raise
        print(f"Shape Cache needs torch {OLDEST_TORCH[0]}.{OLDEST_TORCH[1]} or newer, and this is {torch.__version__}.")
        return 1

    gpus = (kind for kind in ("cuda", "xpu", "mps") if getattr(torch, kind).is_available())
    device = torch.device(arguments.device or next(gpus, "cpu"))
    result = doctor.examine(device, chosen_store(arguments.store), trial=True)
    if arguments.json:
        print(json.dumps(result, indent=2))
    else:
        for finding in result["findings"]:
            print(f"{'PROBLEM' if finding['fix'] else 'ok':8}{finding['subject']:10}{finding['text']}")
            if finding["fix"]:
                print(f"{'':18}To fix it, {finding['fix']}.")
        print(f"Shape Cache {'is' if result['ok'] else 'is not'} ready for {device}.")
    return 0 if result["ok"] else 1


def _device(text: str) -> str:
    import torch

    try:
        return str(torch.device(text.strip().lower()))
    except RuntimeError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a device; try cpu, cuda or cuda:1") from None
