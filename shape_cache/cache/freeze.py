"""The stored count of a model's runs, and whether it makes a run frozen."""

from __future__ import annotations

from collections.abc import Callable

from ..buckets.header import Header, Key
from ..errors import summary
from ..settings import LIMITS, Settings
from ..util.digest import digest
from .model import ModelCache


def is_frozen(settings: Settings, *, warm: bool, runs: int | None) -> bool:
    """`warm` is whether the model has a usable bucket; `runs` is None where the count cannot be read."""
    needed = settings.warmup_runs
    return settings.freeze_after_warmup and (needed == 0 or (warm and (runs is None or runs >= needed)))


class RunCount:
    """Runs are counted per install as well, so that machines that share a store warm up each for itself."""

    def __init__(self, model: ModelCache, install: Key, note: Callable[[str], None]) -> None:
        self._model, self._install, self._note = model, install, note
        self.name = (model.plan.model_hash, digest(install))

    def begin(self, settings: Settings, stored: Callable[[], list[Header]], awaits_builds: bool) -> bool:
        """Whether the run that starts now is frozen. Buckets that are on their way count as there."""
        freeze = settings.freeze_after_warmup
        if is_frozen(settings, warm=False, runs=0):
            return True
        live = [bucket.header for bucket in self._model.live_buckets()]
        if not (awaits_builds or self._any_usable(live) or self._any_usable(stored())):
            self._write(0)  # from here on, a missing count means a lost one
            if freeze:
                self._note("Freeze is on, but this model has no usable build, so it warms up afresh.")
            return False
        if not freeze:
            return False
        uncounted = self._model.ledger.uncounted_runs
        count = self._model.store.read_runs(*self.name)
        if count is not None and uncounted:  # no write, which could undo one of the builder's
            return is_frozen(settings, warm=True, runs=count + uncounted)
        # A count that cannot be kept would never reach `warmup_runs`, and freeze would never hold.
        return is_frozen(settings, warm=True, runs=count) or not self._write(count or 0)

    def restart(self) -> None:
        self._write(0)

    def count_run(self) -> None:
        count = self._model.store.read_runs(*self.name)
        if count is not None and count < LIMITS["warmup_runs"][1]:
            self._write(count + 1)

    def _any_usable(self, headers: list[Header]) -> bool:
        return any(header.is_block and self._install.items() <= header.key.items() for header in headers)

    def _write(self, count: int) -> bool:
        try:
            self._model.store.write_runs(*self.name, count)
        except OSError as error:
            self._note(f"The store cannot be written, so this run is not counted ({summary(error)}).")
            return False
        return True
