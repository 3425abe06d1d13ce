"""`shape-cache demo`: a small Flux goes through several sizes, a freeze and a second process."""

from __future__ import annotations

import copy
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import diffusers
import torch

from ..hosts.handle import compile
from ..util.process import run_module

_ALLOWED_ERROR = 1e-4
_ROW = "  {:<34}{:>6}{:>9}{:>9}{:>6}{:>9}{:>9}{:>9}"


class Demo:
    def __init__(self, store: Path, seed: int, **settings: Any) -> None:
        torch.manual_seed(seed)
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        model: Any = diffusers.FluxTransformer2DModel(
            num_layers=2,
            num_single_layers=4,
            attention_head_dim=32,
            num_attention_heads=4,
            joint_attention_dim=64,
            pooled_projection_dim=32,
            axes_dims_rope=(8, 12, 12),
        )
        self.eager = model.to(self.device).eval()
        self.model = copy.deepcopy(self.eager)
        self.handle = compile(self.model, store, background=False, **settings)
        self.problems: list[str] = []
        print(_ROW.format("job", "built", "restored", "compiled", "plain", "time s", "plain s", "error"), flush=True)

    def job(self, width: int, height: int, batch: int = 1, prompt: int = 64, autocast: bool = False) -> None:
        tokens = (width // 16) * (height // 16)
        shapes = {
            "hidden_states": (batch, tokens, 64),
            "encoder_hidden_states": (batch, prompt, 64),
            "pooled_projections": (batch, 32),
            "timestep": (batch,),
            "img_ids": (tokens, 3),
            "txt_ids": (prompt, 3),
        }
        inputs = {name: torch.rand(shape, device=self.device) for name, shape in shapes.items()}
        with torch.inference_mode(), torch.autocast(self.device, torch.bfloat16, enabled=autocast):
            warnings.filterwarnings("ignore", "Mismatch dtype")  # torch's RMS norm, about its own speed under autocast
            actual, seconds = _timed(self.model, inputs)
            expected, eager_seconds = _timed(self.eager, inputs)
        error = float((actual - expected).norm() / expected.norm())

        run = self.handle.report()["runs"][-1]
        label = f"{width}x{height}, batch {batch}, " + ("bfloat16" if autocast else f"{prompt} tokens")
        counts = (run[name] for name in ("built", "restored", "compiled_calls", "eager_calls"))
        print(_ROW.format(label, *counts, f"{seconds:.2f}", f"{eager_seconds:.2f}", f"{error:.0e}"), flush=True)
        for reason in run["reasons"]:
            print(f"      {reason}", flush=True)
        if not error < _ALLOWED_ERROR:
            self.problems.append(f"{label} differs from the plain model by {error:.0e}")
        if run["eager_calls"] and not autocast:
            self.problems.append(f"{label} did not run compiled")

    def exit_status(self) -> int:
        if self.problems:
            print(f"The demo failed: {self.problems[0]}.", file=sys.stderr)
        return 1 if self.problems else 0


def _timed(model: Any, inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, float]:
    start = time.perf_counter()
    result = model(**inputs).sample.float().cpu()  # the copy waits for a GPU
    return result, time.perf_counter() - start


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="shape-cache-", ignore_cleanup_errors=True) as folder:
        store = Path(folder) / "store"
        print("A small Flux with random weights. 'built' and 'restored' count builds, one for each kind of block;")
        print("'compiled' and 'plain' count block calls; 'error' is relative to the plain, uncompiled model.")
        print("\nWith background off the first job builds, which takes about a minute. No later size does.")
        demo = Demo(store, seed=0)
        demo.job(256, 256)
        demo.job(384, 256)
        demo.job(320, 320, batch=2)
        demo.job(256, 256, batch=3, prompt=77)
        if demo.problems:
            print("A build needs a C++ compiler and Python's headers on a CPU, or Triton on a GPU.", file=sys.stderr)
            return demo.exit_status()

        print("\nFrozen: what is built stays compiled, and what is not runs uncompiled at once.")
        demo.handle.freeze()
        demo.job(512, 384)
        demo.job(256, 256, autocast=True)

        print("\nA second process, frozen, with other weights and an empty Inductor folder.", flush=True)
        status = run_module(__name__, str(store), inductor_folder=str(Path(folder) / "inductor"))
        return demo.exit_status() or status


def _second_process(store: Path) -> int:
    demo = Demo(store, seed=1, freeze_after_warmup=True, warmup_runs=0)
    demo.job(448, 320)
    demo.job(128, 128, batch=4)
    return demo.exit_status()


if __name__ == "__main__":
    sys.exit(_second_process(Path(sys.argv[1])))
