"""Turns a sketch into a finished bucket. It runs in a worker, or in an idle server."""

from __future__ import annotations

import gc
import pickle
from dataclasses import dataclass

import torch

from ..bucket import Header
from ..compiler.versions import set_matmul_precision
from ..doctor import build_obstacle
from ..errors import Miss, summary
from ..host import Host
from ..making import Made, Order, make
from ..store import Blobs
from .sketch import Sketch


@dataclass
class Product:
    header: Header
    blobs: Blobs


@dataclass
class Setback:
    kind: str  # "machine": nothing can be built; "memory"; "unlike": the server must try for itself
    reason: str


Task = tuple[Order, Sketch, set[str]]  # with the graphs that have been built for these sizes
Answer = Product | Setback | None  # None: it has one of those graphs


def produce(order: Order, sketch: Sketch) -> tuple[Made, Product | None]:
    """Raises Miss."""
    with order.ambient.entered(sketch.inference):
        made = make(order, sketch.frame)
    return made, Product(made.header(), made.blobs()) if made.built else None


def answer(request: bytes) -> Answer:
    """In a worker."""
    order = None
    try:
        order, sketch, graphs = pickle.loads(request)
        if obstacle := build_obstacle(order.ambient.device):
            return Setback("machine", obstacle)
        _adopt(order)
        with order.ambient.entered(sketch.inference):
            if graphs and make(order, sketch.frame, build=False).trace.digest in graphs:
                return None
        made, product = produce(order, sketch)
        return product or Setback("unlike", f"in a worker {made.trace.failure}")
    except Exception as error:
        if (order.host if order else Host()).is_out_of_memory(error):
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
    own = type(ambient).now(ambient.device).machine() | order.host.ingredients()
    if not own.items() <= order.key.items():
        raise Miss("its torch, device or packages are not the server's")
