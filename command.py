"""`shape-cache` for a clone that pip has not installed: run this file with ComfyUI's Python."""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).absolute().parent))  # ComfyUI's portable Python leaves it out
    runpy.run_module("shape_cache", run_name="__main__")
