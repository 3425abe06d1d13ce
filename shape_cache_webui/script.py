"""The accordion, and the hooks of a generation."""

from __future__ import annotations

import functools
import sys
import weakref
from typing import Any

import gradio
from modules import devices, scripts, shared

from shape_cache.settings import Settings

from . import options
from .extension import Extension

_TITLE = "Shape Cache"
# In the order of the API's arguments, after `enable`: the label, and the name in an image's parameters.
_TOGGLES = {
    "dynamic": ("One build for any size (dynamic)", "dynamic"),
    "unbacked": ("One build for any batch (unbacked)", "unbacked"),
    "duck_shape": ("Tie equal sizes (duck shape)", "duck shape"),
    "freeze_after_warmup": ("Freeze after warm-up: build no more", "freeze"),
}
_PARAMETERS = (_TITLE, *(f"{_TITLE} {name}" for _, name in _TOGGLES.values()))

_extension = Extension(options.store_settings)


class ShapeCacheScript(scripts.Script):
    _status: Any = None

    def title(self) -> str:
        return _TITLE

    def show(self, is_img2img: bool) -> Any:
        return scripts.AlwaysVisible

    def ui(self, is_img2img: bool) -> list[Any]:
        prefix = f"{'img2img' if is_img2img else 'txt2img'}_shape_cache"
        with gradio.Accordion(_TITLE, open=False, elem_id=prefix):
            # The WebUI keeps a control's default under its label, so this one's has to be its own.
            controls = [gradio.Checkbox(False, label="Enable Shape Cache")]
            with gradio.Row():
                for name, (label, _) in _TOGGLES.items():
                    controls.append(gradio.Checkbox(getattr(Settings, name), label=label, min_width=300))
            self._status = gradio.HTML(_html, elem_id=f"{prefix}_status")
            refresh = gradio.Button("Refresh the status", size="sm", elem_id=f"{prefix}_refresh")
            refresh.click(_html, outputs=self._status, show_progress="hidden")
        readers = (functools.partial(_read_switch, name) for name in _PARAMETERS)
        self.infotext_fields = list(zip(controls, readers, strict=True))
        return controls

    def after_component(self, component: Any, **kwargs: Any) -> None:
        """The tab's hidden field of results changes after each generation."""
        if self._status and kwargs.get("elem_id") == f"generation_info_{'img2img' if self.is_img2img else 'txt2img'}":
            component.change(_html, outputs=self._status, show_progress="hidden")

    def before_process(self, p: Any, *_: Any) -> None:
        _extension.end(succeeded=False)
        options.keep_store(p.override_settings)

    def process_batch(self, p: Any, enable: Any = None, *toggles: Any, **_: Any) -> None:
        """Forge has a later hook, by which another script may have compiled the model."""
        if not hasattr(scripts.Script, "process_before_every_sampling"):
            self.process_before_every_sampling(p, enable, *toggles)
        elif enable is True:  # it saves what the paste button reads before that hook
            _note(p, _chosen(toggles))

    def process_before_every_sampling(self, p: Any, enable: Any = None, *toggles: Any, **_: Any) -> None:
        """A hires pass may have a checkpoint of its own."""
        for name in _PARAMETERS:
            p.extra_generation_params.pop(name, None)
        is_asked, chosen = enable is not False and enable is not None, _chosen(toggles)
        if is_asked and _extension.sample(shared.sd_model, enable, chosen | options.run_settings()):
            _note(p, chosen)
            _end_at_close(p)

    def postprocess(self, p: Any, processed: Any, *_: Any) -> None:
        if runs := _extension.end(succeeded=not shared.state.interrupted, cancelled=True):
            # For the API's `info`. In a new dict, or a script that goes on with `p` would write it into images.
            processed.extra_generation_params = {**p.extra_generation_params, f"{_TITLE} runs": runs}


def _chosen(toggles: tuple[Any, ...]) -> dict[str, Any]:
    """SD.Next passes on as many arguments as a request has."""
    return {name: getattr(Settings, name) for name in _TOGGLES} | dict(zip(_TOGGLES, toggles, strict=False))


def _note(p: Any, chosen: dict[str, Any]) -> None:
    p.extra_generation_params.update(zip(_PARAMETERS, (True, *chosen.values()), strict=True))


def end_unfinished(p: Any) -> None:
    """`postprocess` is left out after an error, and in SD.Next after an interrupt too."""
    if "close" in vars(p):  # else it has not used Shape Cache, and may be inside one that does
        _extension.end(succeeded=False, cancelled=shared.state.interrupted or shared.state.skipped)


def _end_at_close(p: Any) -> None:
    """Forge has no callback for that, but always closes a generation."""
    reference = weakref.ref(p)

    def close() -> None:
        if own := reference():
            end_unfinished(own)
            type(own).close(own)

    p.close = close


def _html() -> str:
    version = getattr(sys.modules.get("modules_forge.forge_version"), "version", None)
    return _extension.html(f"Forge {version}" if version else "SD.Next or another WebUI", devices.device)


def _read_switch(name: str, parameters: dict[str, Any]) -> bool | None:
    """An image made without Shape Cache switches it off, and leaves the toggles as they are."""
    return {"true": True, "false": False}.get(str(parameters.get(name)).lower(), False if name == _TITLE else None)
