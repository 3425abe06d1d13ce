"""The settings that the node and `shape_cache.compile` share, with their defaults and limits."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields
from typing import Any

from .errors import SettingError

LIMITS = {"warmup_runs": (0, 1000), "max_graphs": (1, 256)}
CHOICES = {
    "on_miss": ("eager", "error"),
    "scope": ("blocks", "whole"),
    "mode": ("default", "max-autotune"),
}
_WORDS = {True: "on", False: "off"}


@dataclass(frozen=True)
class Policy:
    """The settings that are part of a bucket's key."""

    dynamic: bool
    unbacked: bool
    duck_shape: bool
    size_oblivious: bool
    scope: str
    mode: str

    def ingredients(self) -> dict[str, str]:
        return {name: _WORDS.get(value, value) for name, value in asdict(self).items()}

    @classmethod
    def of_key(cls, key: dict[str, str]) -> Policy:
        """The reverse of `ingredients`."""
        switches: dict[str, Any] = {word: value for value, word in _WORDS.items()}
        words = {field.name: key.get(field.name, "") for field in fields(cls)}
        return cls(**{name: switches.get(word, word) for name, word in words.items()})


ANY_SIZE = Policy(dynamic=True, unbacked=False, duck_shape=False, size_oblivious=False, scope="blocks", mode="default")


@dataclass(frozen=True)
class Settings:
    dynamic: bool = True
    unbacked: bool = True
    duck_shape: bool = False
    freeze_after_warmup: bool = False
    warmup_runs: int = 1
    on_miss: str = "eager"
    max_graphs: int = 8
    size_oblivious: bool = False
    scope: str = "blocks"
    mode: str = "default"
    background: bool = True
    verify: bool = True

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in LIMITS:
                low, high = LIMITS[name]
                valid = type(value) is int and low <= value <= high
                expected = f"a whole number from {low} to {high}"
            elif name in CHOICES:
                valid = value in CHOICES[name]
                expected = " or ".join(map(repr, CHOICES[name]))
            else:
                valid = isinstance(value, bool)
                expected = "True or False"
            if not valid:
                raise SettingError(f"{name} must be {expected}, not {value!r}.")

    @classmethod
    def named(cls, values: dict[str, Any]) -> Settings:
        known = [field.name for field in fields(cls)]
        for name in values:
            if name not in known:
                raise SettingError(f"There is no setting {name!r}. The settings are {', '.join(known)}.")
        return cls(**values)

    @property
    def policy(self) -> Policy:
        # The two symbol toggles do nothing without `dynamic`, so then they must not split buckets.
        return Policy(
            dynamic=self.dynamic,
            unbacked=self.unbacked,
            duck_shape=self.dynamic and self.duck_shape,
            size_oblivious=self.dynamic and self.size_oblivious,
            scope=self.scope,
            mode=self.mode,
        )
