"""`shape-cache doctor` for a clone that pip has not installed: run this file with ComfyUI's Python."""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.argv.insert(1, "doctor")
    runpy.run_path(str(Path(__file__).with_name("command.py")), run_name="__main__")
