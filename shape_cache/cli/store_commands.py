"""The commands that work on a store. None of them imports torch."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..store import Store
from ..util.amounts import parse_size
from . import looking, transfer, upkeep
from .console import Answer, execute

_TARGET = "a model's hash or file name, or a bucket's id; four digits of a hash or id will do"


def add_store_commands(commands: Any) -> None:
    def add(
        name: str, work: Callable[[Store, argparse.Namespace], Answer], about: str, targets: str | None = None
    ) -> argparse.ArgumentParser:
        parser: argparse.ArgumentParser = commands.add_parser(name, help=about, description=about)
        if targets:
            parser.add_argument(
                "targets", nargs=targets, metavar="TARGET", help=_TARGET + "; default all" * (targets == "*")
            )
        parser.add_argument("--store", metavar="FOLDER", help="by default the one that Shape Cache would use")
        parser.add_argument("--json", action="store_true", help="print the result as JSON")
        parser.set_defaults(command=functools.partial(execute, name, work))
        return parser

    add("list", looking.list_models, "list the models in the store")
    add("show", looking.show, "show a model's buckets, or all about one bucket", "+")
    add("verify", looking.verify, "check every byte; exits with 1 if a bucket is damaged", "*")
    prune = add("prune", upkeep.prune, "remove what is damaged, left over or beyond the size limit")
    prune.add_argument("--max-size", type=_size, metavar="SIZE", help="such as 2GB; default the store's limit")
    prune.add_argument("--unused-days", type=_days, metavar="N", help="also remove buckets unused for so long")
    prune.add_argument("--dry-run", action="store_true", help="only say what would be removed")
    remove = add("remove", upkeep.remove, "remove models or buckets from this store", "+")
    remove.add_argument("--force", action="store_true", help="pinned ones too")
    add("pin", functools.partial(upkeep.pin, pinned=True), "keep models or buckets from eviction", "+")
    add("unpin", functools.partial(upkeep.pin, pinned=False), "let them be evicted again", "+")
    export = add("export", transfer.export, "write buckets into one file", "*")
    export.add_argument("--output", "-o", type=Path, required=True, metavar="FILE")
    export.add_argument("--force", action="store_true", help="replace the file if there is one")
    take = add("import", transfer.take_in, "check an export, then add it to the store")
    take.add_argument("file", type=Path, help="from someone you trust: a bucket is code")
    take.add_argument("--strict", action="store_true", help="refuse it if a bucket is for another environment")
    add("push", transfer.push, "upload buckets to the remote, and wait until they are there", "*")


def _size(text: str) -> float:
    try:
        return parse_size(text) or float("inf")
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} {error}") from None


def _days(text: str) -> int:
    if not text.strip().isdecimal() or len(text) > 6:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of days")
    return int(text)
