"""What a worker does with a task."""

from __future__ import annotations

import gc
import pickle
from dataclasses import dataclass

import torch

from ..blocks.host import Process
from ..compiler.versions import set_matmul_precision
from ..doctor.findings import build_obstacle
from ..errors import Miss, summary
from .producing import Order, Product, produce
from .sketch import Sketch


@dataclass
class Setback:
    kind: str  # "machine": nothing can be built; "memory"; "unlike": the server must try for itself
    reason: str


Task = tuple[Order, Sketch, set[str]]  # with the graphs that have been built for these sizes
Answer = Product | Setback


def answer(request: bytes) -> Answer:
    order = None
    try:
        order, sketch, graphs = pickle.loads(request)
        if obstacle := build_obstacle(order.ambient.device):
            return Setback("machine", obstacle)
        _adopt(order)
        sketch.make_packs_importable()
        product = produce(order, sketch.frame, known=graphs)
        return Setback("unlike", f"in a worker {product.failure}") if product.failure else product.portable()
    except Exception as error:
        if (order.process if order else Process()).is_out_of_memory(error):
            return Setback("memory", f"the build worker ran out of memory ({summary(error)})")
        return Setback("unlike", f"a worker could not reproduce it ({summary(error)})")
    finally:
        gc.collect()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()


def _adopt(order: Order) -> None:
    ambient = order.ambient
    torch.set_num_threads(ambient.threads)
    torch.set_default_dtype(ambient.default_dtype)
    torch.use_deterministic_algorithms(ambient.deterministic)
    set_matmul_precision(ambient.device, ambient.matmul_precision)
    if ambient.device.type != "cpu":
        torch.get_device_module(ambient.device).set_device(ambient.device)
    own = type(ambient).now(ambient.device).machine() | order.process.ingredients()
    if not own.items() <= order.key.items():
        raise Miss("its torch, device or packages are not the server's")
