"""ComfyUI as the engine sees it."""

from ...shape_cache.blocks.host import Host
from .layers import LAYERS
from .options import ComfyOptions
from .process import ComfyProcess

COMFYUI = Host(LAYERS, ComfyOptions(), ComfyProcess())
