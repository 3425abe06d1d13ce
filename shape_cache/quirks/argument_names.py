"""What is known about model families, by the names of their blocks' arguments."""

from __future__ import annotations

_TEXT = frozenset({"txt", "context", "encoder_hidden_states"})
_DIMENSIONS = {
    3: {1: "token count", 2: "feature width"},  # batch, tokens, features
    4: {1: "channel count", 2: "height", 3: "width"},
    5: {1: "channel count", 2: "frame count", 3: "height", 4: "width"},
}
_LATENTS = frozenset({"x", "img", "cx", "hidden_states", "sample", "input", "input_tensor"})
_ROLES = {3: {1: "tokens"}, 4: {2: "height", 3: "width"}, 5: {2: "frames", 3: "height", 4: "width"}}


def argument_of(leaf: str) -> str:
    return leaf.split(".")[0]


def size_roles(shapes: dict[str, list[int]]) -> dict[str, str]:
    """Among a call's tensors, the names of the sizes that follow the picture and the prompt."""
    text = [leaf for leaf, shape in shapes.items() if argument_of(leaf) in _TEXT and len(shape) == 3]
    others = [leaf for leaf, shape in shapes.items() if leaf not in text and len(shape) in _ROLES]
    roles = {"prompt_tokens": f"{text[0]}:1"} if text else {}
    for leaf in sorted(others, key=lambda leaf: argument_of(leaf) not in _LATENTS)[:1]:
        roles.update({role: f"{leaf}:{dimension}" for dimension, role in _ROLES[len(shapes[leaf])].items()})
    return roles


def dimension_words(leaf: str, dimension: int, rank: int) -> str:
    """A user's name for one dimension of an argument, such as "the token count of img"."""
    argument = argument_of(leaf)
    if argument in _TEXT and (rank, dimension) == (3, 1):
        return f"the prompt length ({leaf})"
    words = _DIMENSIONS.get(rank, {}).get(dimension) if argument in _LATENTS | _TEXT else None
    return f"the {words} of {leaf}" if words else f"dimension {dimension} of {leaf}"
