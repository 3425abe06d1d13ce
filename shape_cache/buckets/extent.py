"""What a bucket covers, in a user's terms: its conditions on tensor sizes, turned into ranges and words."""

from __future__ import annotations

import bisect
from dataclasses import dataclass, replace
from typing import Any

from ..quirks.argument_names import size_roles
from .coverage import Coverage, is_index_limit
from .expressions import Expression, evaluate, holds, sizes_in
from .header import Header
from .workload import Workload

_ENDLESS = {"batch": 2**16}  # a range that reaches this has no end worth telling
_ENDLESS_SIZE = 2**24
_PICTURE = ("tokens", "frames", "height", "width")


@dataclass(frozen=True)
class _Range:
    built: int
    low: int
    high: int | None

    @property
    def exact(self) -> bool:
        return self.low == self.high

    @property
    def free(self) -> bool:
        return self.high is None and self.low <= 2  # torch sets a size of 1 apart

    def words(self, scale: int = 1) -> str:
        if self.high is None:
            return f"{self.low * scale} or more"
        return str(self.low * scale) if self.exact else f"{self.low * scale} to {self.high * scale}"


def extent(header: Header) -> dict[str, Any]:
    """`ranges` are in the block's own units, each with the other sizes held as they were at the build."""
    if not header.is_block:
        return {"covers": header.region_name, "ranges": {}}
    coverage, built_for = header.coverage, header.built_for
    roles = size_roles({leaf: coverage.example.shape(leaf) for leaf in coverage.example.tensors})
    if coverage.example.batch:
        roles["batch"] = coverage.example.batch
    ranges = {role: _range(coverage, name, _ENDLESS.get(role, _ENDLESS_SIZE)) for role, name in roles.items()}
    told = {role: _without_index_limits(coverage, roles[role], item) for role, item in ranges.items()}
    words = [_size({role: told[role] for role in _PICTURE if role in told}, built_for)]
    if "batch" in told:
        words.append(_batch(told["batch"], built_for))
    if "prompt_tokens" in told and not told["prompt_tokens"].free:
        words.append(f"prompts of {told['prompt_tokens'].words()} tokens")
    words += _limits(header, {name: role for role, name in roles.items() if not told[role].exact})
    if told != ranges:
        words.append(_index_limit(coverage))
    return {
        "covers": ", ".join(filter(None, words)) or "calls like the one that it was built for",
        "ranges": {role: [item.low, item.high] for role, item in ranges.items()},
    }


def _range(coverage: Coverage, name: str, endless: int) -> _Range:
    sizes, tied = coverage.example.sizes, _tied(coverage, name)
    bounds = [item for item in coverage.conditions if _is_bound(item) and tied.intersection(sizes_in(item))]

    def covered(size: int) -> bool:
        return all(holds(bound, {**sizes, **dict.fromkeys(tied, size)}) for bound in bounds)

    built = sizes[name]
    low = 1 + bisect.bisect_left(range(1, built), True, key=covered)
    high = built - 1 + bisect.bisect_left(range(built, endless + 1), True, key=lambda size: not covered(size))
    return _Range(built, low, None if high >= endless else high)


def _without_index_limits(coverage: Coverage, name: str, item: _Range) -> _Range:
    """Those limit a product of sizes, so they are told once and not as the end of each range."""
    if item.high is None:
        return item
    sizes, tied = coverage.example.sizes, _tied(coverage, name)
    limits = [condition for condition in coverage.conditions if is_index_limit(condition)]
    beyond = {**sizes, **dict.fromkeys(tied, item.high + 1)}
    is_fixed = any(["==", other, item.built] in coverage.conditions for other in tied)
    return item if is_fixed or all(holds(limit, beyond) for limit in limits) else replace(item, high=None)


def _index_limit(coverage: Coverage) -> str:
    limits = filter(is_index_limit, coverage.conditions)
    times = min(bound / max(evaluate(size, coverage.example.sizes), 1) for _, size, bound in limits)
    shown = int(times) if times >= 10 else int(times * 10) / 10
    return f"up to {shown} times the size that it was built for (32-bit indexing)"


def _is_tie(condition: Expression) -> bool:
    return condition[0] == "==" and all(isinstance(side, str) for side in condition[1:])


def _is_bound(condition: Expression) -> bool:
    """Whether it holds on one unbroken stretch of a size."""
    if condition[0] == "==":
        return {type(side) for side in condition[1:]} == {str, int}
    return condition[0] in ("<", "<=", ">", ">=")


def _tied(coverage: Coverage, name: str) -> set[str]:
    """The sizes that must equal this one."""
    tied, ties = {name}, [set(condition[1:]) for condition in coverage.conditions if _is_tie(condition)]
    while more := [tie for tie in ties if tie & tied and not tie <= tied]:
        tied.update(*more)
    return tied


def _size(ranges: dict[str, _Range], built_for: Workload | None) -> str | None:
    if not ranges:
        return None
    if all(item.exact for item in ranges.values()):
        if built_for:
            return built_for.size
        return ", ".join(_in_units(role, item, None) for role, item in ranges.items())
    bounded = [_in_units(role, item, built_for) for role, item in ranges.items() if not item.free]
    if bounded:
        return f"sizes with {' and '.join(bounded)}"
    return "any size and frame count" if built_for and built_for.frames > 1 else "any size"


def _in_units(role: str, item: _Range, built_for: Workload | None) -> str:
    if role == "tokens":
        return f"{item.words()} tokens" + (f" ({built_for.size} has {item.built})" if built_for else "")
    if role != "frames" and built_for and "tiled" not in (built_for.action or ""):
        scale, rest = divmod(getattr(built_for, role), item.built)
        if not rest:
            return f"a {role} of {item.words(scale)} pixels"
    return (
        f"{item.words()} latent frame{'s' * (item.high != 1)}" if role == "frames" else f"latent {role} {item.words()}"
    )


def _batch(item: _Range, built_for: Workload | None) -> str:
    if (item.low, item.high) == (1, None):
        return "any batch"
    if item.exact and built_for and built_for.guidance:
        return f"batch {item.low} (or {built_for.batch} with guidance)"
    return f"batch {item.words()}"


def _limits(header: Header, roles: dict[str, str]) -> list[str]:
    """The conditions that no range shows. `roles` has the sizes that may vary, by name."""
    coverage, limits = header.coverage, []
    for name, role in roles.items():
        others = [roles[other] for other in _tied(coverage, name) if other in roles and other > name]
        limits += [f"only where {role} = {other}".replace("_", " ") for other in sorted(others)]
    if any(_skips_sizes(coverage, condition, name) for condition in coverage.conditions for name in roles):
        limits.append("except some odd sizes")
    return limits


def _skips_sizes(coverage: Coverage, condition: Expression, name: str) -> bool:
    """As a remainder does, where a model pads its input."""
    if _is_bound(condition) or sizes_in(condition) != [name]:
        return False
    return not all(holds(condition, {name: coverage.example.sizes[name] + step}) for step in range(1, 17))
