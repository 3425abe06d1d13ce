"""A model call in a user's terms. Blocks see only tokens, so the host adapter supplies it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    width: int  # in pixels
    height: int
    frames: int = 1
    batch: int = 1  # pictures or videos
    guidance: bool = False  # whether the negative prompt runs in the same call, which doubles the blocks' batch
    prompt_tokens: int | None = None
    action: str | None = None  # a VAE's, such as "tiled decode"

    @property
    def size(self) -> str:
        frames = f", {self.frames} frames" if self.frames > 1 else ""
        return f"{self.width}x{self.height}{frames}" + (f" ({self.action})" if self.action else "")

    def __str__(self) -> str:
        return self.size + (f", batch {self.batch}" if self.batch > 1 else "")

    def unlike(self, known: Iterable[Workload]) -> str | None:
        """Words that tell it from the nearest known one. None if it is known."""

        def differences(other: Workload) -> tuple[bool, ...]:
            names = ("size", "batch", "guidance", "prompt_tokens")
            return tuple(getattr(self, name) != getattr(other, name) for name in names)

        size, batch, guidance, prompt = min(map(differences, known), default=(True, False, False, False))
        words = f"{self.size}, batch {self.batch}" if batch else str(self)
        if guidance:
            return f"{words} {'with' if self.guidance else 'without'} guidance"
        if size or batch:
            return words
        return f"{words} with a prompt of {self.prompt_tokens} tokens" if prompt else None
