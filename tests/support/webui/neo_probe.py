"""Lets Neo load the small checkpoints and choose its attention as a GPU would."""

import os
import sys
from pathlib import Path

from backend import attention, loader
from huggingface_guess import model_list
from modules import images, paths, script_callbacks

loader.HF = os.fspath(Path(paths.models_path, "configurations"))
for size in ("model_channels", "transformer_depth", "context_dim"):
    model_list.SDXL.unet_config.pop(size, None)
model_list.WAN21_T2V.unet_extra_config = {"text_dim": 64}


def choose_attention(name):
    """Without a GPU, xformers' and Flash's functions log an error and go on with torch's kernel."""
    for module in [module for path, module in sys.modules.items() if path.startswith("backend.nn.")]:
        if hasattr(module, "attention_function"):
            module.attention_function = ATTENTIONS[name]


ATTENTIONS = {name: getattr(attention, f"attention_{name}") for name in ("pytorch", "xformers", "flash")}
ATTENTIONS["doubled"] = lambda *args, **kwargs: attention.attention_pytorch(*args, **kwargs) * 2
images.save_video = lambda *_, **__: None  # which needs ffmpeg


def add_routes(_, app):
    app.add_api_route("/probe/attention/{name}", choose_attention)


script_callbacks.on_app_started(add_routes)
