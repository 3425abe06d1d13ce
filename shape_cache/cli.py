"""The `shape-cache` command."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from . import __version__


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="shape-cache", description="torch.compile for diffusion models, built once.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    about = "build, freeze and restore a small random-weight Flux; needs no ComfyUI and no download"
    commands.add_parser("demo", help=about, description=about).set_defaults(command=_demo)
    status: int = parser.parse_args(argv).command()
    return status


def _demo() -> int:
    from . import demo

    return demo.main()
