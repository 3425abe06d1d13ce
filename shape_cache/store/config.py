"""The operator's settings for the store: from the environment, else from a file. Never from a workflow.

No message quotes a value or a line, since a secret may have been put in the wrong place.
"""

from __future__ import annotations

import configparser
import difflib
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..util.amounts import parse_size
from ..util.files import parsed_json, read_text
from ..util.process import Variable, variable

FILE = "shape-cache.conf"
_SHORTEST_KEY = 32
_FREE_TEXT = ("remote", "signing_key")
_SECTION = "Shape Cache"  # which the file itself does not name
# configparser would end a value at a mark in quotes too, as in an address or in JSON.
_QUOTED_OR_COMMENT = re.compile(r"""^'[^']*'|"[^"]*"|(?P<comment>(?:^|\s)[#;].*)""")


@dataclass(frozen=True)
class RemoteConfig:
    url: str = field(repr=False)
    signing_key: bytes = field(repr=False)
    options: dict[str, Any] = field(default_factory=dict, repr=False)  # for fsspec
    read_only: bool = False
    timeout: float = 10.0

    @property
    def shown_url(self) -> str:
        """Without a user, a password or a query."""
        scheme, mark, rest = self.url.partition("://")
        return scheme + mark + re.split("[?#]", rest.rpartition("@")[2])[0]


@dataclass(frozen=True)
class Config:
    max_size: int | None = 10 * 10**9
    remote: RemoteConfig | None = None
    problems: tuple[str, ...] = ()
    measure: bool = True  # whether buckets are timed against eager


def _switch(text: str) -> bool:
    if text.lower() not in configparser.ConfigParser.BOOLEAN_STATES:
        raise ValueError("must be true or false")
    return configparser.ConfigParser.BOOLEAN_STATES[text.lower()]


def _seconds(text: str) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(s|sec|seconds?)?", text.lower())
    if not 0 < (seconds := float(found[1]) if found else math.nan) <= 3600:
        raise ValueError("must be seconds, above 0 and up to 3600, such as 10 or 2.5")
    return seconds


def _key(text: str) -> bytes:
    if len(text) < _SHORTEST_KEY:
        raise ValueError(f"must have {_SHORTEST_KEY} characters or more")
    return text.encode(errors="replace")


def _options(text: str) -> dict[str, Any]:
    try:
        return {**parsed_json(text)}
    except (TypeError, ValueError):
        raise ValueError("must be a JSON object") from None


_SETTINGS: dict[str, tuple[Variable, Callable[[str], Any]]] = {
    "max_size": ("SHAPE_CACHE_MAX_SIZE", parse_size),
    "measure": ("SHAPE_CACHE_MEASURE", _switch),
    "remote": ("SHAPE_CACHE_REMOTE", str),
    "remote_read_only": ("SHAPE_CACHE_REMOTE_READ_ONLY", _switch),
    "remote_timeout": ("SHAPE_CACHE_REMOTE_TIMEOUT", _seconds),
    "remote_options": ("SHAPE_CACHE_REMOTE_OPTIONS", _options),
    "signing_key": ("SHAPE_CACHE_SIGNING_KEY", _key),
}


def read_config(store: Path, max_size: str = "") -> Config:
    """While any setting is wrong nothing is evicted and no remote is used, so a slip loses and publishes nothing.

    `max_size` is from a host's own settings, and comes before the file's.
    """
    named = variable("SHAPE_CACHE_CONFIG")
    path = Path(named).expanduser() if named else store / FILE
    problems, values = [], dict[str, Any]()
    try:
        path = _as_saved(path)
        written = _read_file(path, required=bool(named))
    except ValueError as error:
        written = {}
        problems.append(f"{path} {error}")
    for name, (variable_name, parse) in _SETTINGS.items():
        given, source = variable(variable_name), str(variable_name)
        if not given:
            on_page = name == "max_size" and max_size.strip()
            given, source = (max_size, "The size limit") if on_page else (written.get(name, ""), f"{name} in {path}")
        text = re.sub(r"""^(["'])(.*)\1$""", r"\2", given.strip())
        try:
            values |= {name: parse(text)} if text else {}
        except ValueError as error:
            problems.append(f"{source} {error}")
    if "remote" in values and "signing_key" not in values and not problems:
        problems.append("A remote needs a signing key: set SHAPE_CACHE_SIGNING_KEY")
    if problems:
        effect = "Until then nothing is evicted and no remote is used"
        sentences = tuple(f"{problem}. Correct it and restart. {effect}." for problem in problems)
        return Config(None, None, sentences, values.get("measure", True))
    extras = {name.removeprefix("remote_"): value for name, value in values.items() if name.startswith("remote_")}
    remote = RemoteConfig(values["remote"], values["signing_key"], **extras) if "remote" in values else None
    return Config(values.get("max_size", Config.max_size), remote, measure=values.get("measure", True))


def _as_saved(path: Path) -> Path:
    """Notepad adds `.txt`, which Windows then hides. Raises ValueError."""
    other = path.with_name(f"{path.name}.txt") if path.name else path
    found = [item for item in (path, other) if os.path.isfile(item)]
    if len(found) > 1:
        raise ValueError(f"has {other.name} beside it; keep one of the two")
    return found[0] if found else path


def _read_file(path: Path, *, required: bool) -> dict[str, str]:
    """Raises ValueError. configparser's own messages quote the line."""
    try:
        lines = [line.strip() for line in read_text(path).splitlines()]
    except OSError as error:
        if required or not isinstance(error, (FileNotFoundError, NotADirectoryError)):
            raise ValueError(f"cannot be read ({error.strerror})") from None
        return {}
    names = [_name_of(line.partition("=")[0]) for line in lines]
    parser = _Parser(delimiters="=", interpolation=None)
    try:
        parser.read_file([f"[{_SECTION}]", *lines])
    except configparser.DuplicateOptionError as error:
        known = error.option if error.option in _SETTINGS else "something"
        raise ValueError(f"sets {known} a second time on line {(error.lineno or 0) - 1}") from None
    except configparser.Error as error:
        raise _unknown(names, (getattr(error, "lineno", None) or vars(error)["errors"][0][0]) - 1) from None
    written = dict(parser[_SECTION])
    for name in (*(_name_of(f"[{section}]") for section in parser.sections()[1:]), *written):
        if name not in _SETTINGS:
            raise _unknown(names, next(number for number, own in enumerate(names, 1) if own.startswith(name)))
    return {name: _without_comment(text, name, names.index(name) + 1) for name, text in written.items()}


class _Parser(configparser.ConfigParser):
    def optionxform(self, optionstr: str) -> str:
        return _name_of(optionstr)


def _name_of(text: str) -> str:
    return text.strip().lower().replace("-", "_").removeprefix("shape_cache_")


def _unknown(names: list[str], line: int) -> ValueError:
    nearest = difflib.get_close_matches(names[line - 1], _SETTINGS, 1) or ["max_size"]
    return ValueError(f"has no known setting on line {line}; a line is like `{nearest[0]} = ...`")


def _without_comment(text: str, name: str, line: int) -> str:
    comment = next(filter(None, (found["comment"] for found in _QUOTED_OR_COMMENT.finditer(text))), "")
    value, mark = text.removesuffix(comment).strip(), comment.strip()[:2].strip()
    if name in _FREE_TEXT and len(mark) == 2 and not value.endswith(('"', "'")):
        raise ValueError(
            f"has a {mark[0]} on line {line} that may start a comment or belong to {name}; put the value in quotes"
        )
    return value
