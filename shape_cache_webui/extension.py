"""The extension's state, which txt2img and img2img share. The engine is imported only under a torch that can run it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from shape_cache import __version__
from shape_cache.buckets.machine import OLDEST_TORCH, minor_version
from shape_cache.errors import SettingError, ShapeCacheError
from shape_cache.settings import Settings

from . import status

if TYPE_CHECKING:
    from .generations import Generations

log = logging.getLogger("shape_cache")


class Extension:
    def __init__(self, store_settings: Callable[[], tuple[Path, str]]) -> None:
        self._store_settings = store_settings
        self._generations: Generations | None = None
        self._store: tuple[Path, str] | None = None
        self._obstacle: str | None = None

    def sample(self, sd_model: Any, enable: Any, settings: dict[str, Any]) -> bool:
        """Whether this pass goes through the engine. If not, the log says why, once."""
        try:
            if enable is not True:
                raise SettingError(f"its first argument must be true or false, not {enable!r}.")
            self._opened().sample(sd_model, Settings.named(settings))
        except ShapeCacheError as error:
            if self._obstacle != (obstacle := _is_off(error)):
                log.warning("%s", obstacle)
            self._obstacle = obstacle
        else:
            self._obstacle = None
        return self._obstacle is None

    def end(self, *, succeeded: bool, cancelled: bool = False) -> list[dict[str, Any]]:
        records = self._generations.end(succeeded=succeeded, cancelled=cancelled) if self._generations else []
        return [run.to_json() for run in records]

    def html(self, host: str, device: torch.device) -> str:
        try:
            generations = self._generations or self._opened()  # only a generation may switch the store
        except ShapeCacheError as error:
            return status.notice(_is_off(error))
        from shape_cache.doctor.bug_report import bug_report

        store, models = generations.caches.store, generations.catalogue([device]).models()
        runs, builds = [run.to_json() for run in generations.last], generations.builder.to_json()
        latest = status.notice(self._obstacle) if self._obstacle else status.runs_html(runs, models)
        records = [run.to_json() for run in generations.records()]
        report = bug_report(f"Shape Cache {__version__} in {host}", device, records, models)
        return "".join(
            [
                *(latest, status.builds_html(builds, records), *map(status.notice, store.status()["problems"])),
                *(status.models_html(models, store.folder), status.report_html(report)),
            ]
        )

    def _opened(self) -> Generations:
        _check_torch()
        from .generations import Generations

        store = self._store_settings()
        if self._generations is None or store != self._store:
            self.end(succeeded=False)
            self._generations, self._store = Generations(*store), store
        return self._generations


def _check_torch() -> None:
    if minor_version(torch.__version__) < OLDEST_TORCH:
        needed = ".".join(map(str, OLDEST_TORCH))
        raise ShapeCacheError(f"it needs torch {needed} or newer, and this WebUI has {torch.__version__}.")


def _is_off(error: ShapeCacheError) -> str:
    return f"Shape Cache is off, and images are generated as usual: {error}"
