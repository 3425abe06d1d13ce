"""Has Inductor and Triton build for an H100 on a machine that has none. It patches the process for good.

Tensors stay on the CPU. A graph is moved to the GPU on its way into Inductor, with fake inputs, so the decompositions,
fusions and kernels are those of the GPU. The generated module then allocates on the CPU, and each launch of a Triton
kernel goes to a function of the caller's.
"""

import contextlib
import functools
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import torch
import torch._inductor.compile_fx
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config, scheduler
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.runtime_utils import triton_hash_to_path_key
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.backends.compiler import GPUTarget

from .speed import PYTHON_PATH

GPU = torch.device("cuda", 0)
named = set()  # the indices of the GPUs that generated code has asked for
H100 = SimpleNamespace(
    **{"name": "NVIDIA H100", "gcnArchName": "NVIDIA H100", "major": 9, "minor": 0, "warp_size": 32},
    **{"multi_processor_count": 132, "regs_per_multiprocessor": 65536, "max_threads_per_multi_processor": 2048},
    **{"max_threads_per_block": 1024, "total_memory": 80 * 2**30, "L2_cache_size": 50 * 2**20},
    **{"shared_memory_per_block_optin": 232448, "shared_memory_per_multiprocessor": 233472},
)


def output_of(module, folder, *arguments):
    """What one of these helpers prints as JSON, run in a process of its own with empty Inductor and Triton folders."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TRITON_")}
    environment["PYTHONPATH"] = PYTHON_PATH
    environment["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, "-m", f"support.{module}", *map(str, arguments)]
    return json.loads(subprocess.run(command, env=environment, cwd=folder, stdout=subprocess.PIPE, check=True).stdout)


def install(launch, *, binaries):
    """`launch` gets a kernel's autotuner and its arguments. Without `binaries`, Triton compiles nothing."""
    _describe_device()
    _allocate_on_cpu()
    _replace_launches(launch, binaries)
    config.compile_threads = 1  # Inductor's pool would not have these patches
    config.shape_padding = False  # decided by timing products on the device
    config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    torch._inductor.compile_fx.compile_fx = on_gpu(torch._inductor.compile_fx.compile_fx)


def on_gpu(compile):
    """For a function of a Dynamo graph and its inputs."""

    @functools.wraps(compile)
    def moved(graph, inputs, *args, **kwargs):
        if any(isinstance(item, torch.Tensor) and item.is_cuda for item in inputs):
            return compile(graph, inputs, *args, **kwargs)
        for node in graph.graph.nodes:
            node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), _moved_device)
            if node.target is torch.nn.functional.scaled_dot_product_attention:
                node.target = flash_attention
        graph.recompile()
        traced = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
        with torch._guards.TracingContext.get().fake_mode:
            inputs = list(map(_moved_input, inputs, traced))
        return compile(graph, inputs, *args, **kwargs)

    return moved


def index_type(kernel):
    return kernel.triton_meta["signature"]["xnumel"]


def flash_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False):
    """ComfyUI's first choice. Torch would ask the device which kernels it has."""
    assert attn_mask is None
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal)[0]


def cudnn_layout(input, weight):
    """That of a 2-d convolution's result."""
    layouts = map(torch._prims_common.suggest_memory_format, (input, weight))
    return torch.channels_last if torch.channels_last in layouts else torch.contiguous_format


def _moved_device(value):
    return GPU if isinstance(value, torch.device) else value


def _moved_input(given, traced):
    if not isinstance(traced, torch.Tensor) or not traced.ndim:  # Dynamo passes a float as a tensor on the CPU
        return given
    return torch.empty_strided(traced.shape, traced.stride(), dtype=traced.dtype, device=GPU)


def _describe_device():
    for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
        owner.get_device_properties = lambda device=None: H100
        owner.current_device = lambda: GPU.index
        owner.set_device = named.add
        owner.is_bf16_supported = lambda including_emulation=False: True
    torch._C._conv_determine_backend_memory_format = lambda input, weight, backend: cudnn_layout(input, weight)
    scheduler.has_triton = lambda: True
    triton_helpers.set_driver_to_gpu = lambda: None
    target = GPUTarget("cuda", 10 * H100.major + H100.minor, H100.warp_size)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target, utils=None))


def _allocate_on_cpu():
    guards = torch._C._dynamo.guards
    guards._empty_strided_cuda = guards._empty_strided_cpu
    torch.cuda._DeviceGuard = lambda index: contextlib.nullcontext(named.add(index))
    torch._C._cuda_getCurrentRawStream = lambda index: named.add(index) or 0
    written = PythonWrapperCodegen.val_to_arg_str

    def on_cpu(wrapper, value, *args, **kwargs):
        return written(wrapper, torch.device("cpu") if isinstance(value, torch.device) else value, *args, **kwargs)

    PythonWrapperCodegen.val_to_arg_str = on_cpu


def _replace_launches(launch, binaries):
    def precompile(kernel, warm_cache_only=False, **_):
        kernel.configs = kernel.configs and kernel.configs[:1]  # there is nothing to tune them on
        if binaries and not kernel.compile_results:
            kernel._precompile_worker()
        if not warm_cache_only:
            kernel._make_launchers()

    def make_launchers(kernel):
        kernel.launchers = [
            SimpleNamespace(config=result.config, cache_hash=triton_hash_to_path_key(result.kernel.hash))
            for result in kernel.compile_results
        ]

    CachingAutotuner.precompile, CachingAutotuner._make_launchers = precompile, make_launchers
    CachingAutotuner.run = lambda kernel, *args, stream: launch(kernel, args)
