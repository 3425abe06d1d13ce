"""Generates and compiles a graph's code with Inductor."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from ...errors import Miss
from ...kernels.gelu import gelu
from ..graph.inspection import value_of
from ..isolation import own_random_numbers, wrapped
from ..programs.program import Program
from ..rewrites import rsqrt, split
from ..scratch import checked_headers
from ..versions import keeping_roundings, patched
from .buffers import SchedulePasses, write_in_place
from .cpp_settings import portable_cpp
from .gpu import gpu_settings

_MODES = {"default": "default", "max-autotune": "max-autotune-no-cudagraphs"}
_16_BITS = (torch.float16, torch.bfloat16)
_OPERATIONS_WITH_ROUNDINGS = 120  # in one kernel. Inductor's 30 would split one, since a rounding counts as two


@dataclass(frozen=True)
class Tuning:
    """What a host changes in a build. It acts after the graph's digest has been taken."""

    decompositions: dict[Any, Any] = field(default_factory=dict)  # by custom op, torch operations that can be fused
    rewrites: Sequence[Callable[[fx.GraphModule], None]] = ()


def build(
    graph: fx.GraphModule, inputs: Sequence[Any], mode: str, tuning: Tuning, overwritten: list[int], *, unbacked: bool
) -> Program:
    """Only Inductor's generated module is kept, without AOTAutograd's run-time wrappers around it.

    Those have nothing to do for a graph of plain tensors that records no gradients and changes no
    input. The check below refuses any graph for which they would. The graph returns the new values of its
    `overwritten` inputs last.
    """
    from torch._functorch import config as autograd_config
    from torch._inductor import compile_fx, config
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.runtime import compile_tasks

    counts = [_counts(graph)]
    generated: list[Any] = []
    schedule = SchedulePasses()

    def generate(lowered: fx.GraphModule, lowered_inputs: Sequence[Any], **options: Any) -> Any:
        counts.append(_counts(lowered))
        compile_lowered = config.patch(gpu_settings(lowered))(compile_fx.compile_fx_inner)
        code = None
        if overwritten:
            in_place = copy.deepcopy(lowered)
            write_in_place(in_place, overwritten)
            code = compile_lowered(in_place, lowered_inputs, **options)
        if code is None or not schedule.writes_last:  # then the new values are copied in afterwards
            (torch._guards.TracingContext.get().output_strides or []).clear()
            code = compile_lowered(lowered, lowered_inputs, **options)
        generated.append(code)
        return code

    for rewrite in tuning.rewrites:
        rewrite(graph)
    on_cpu = all(item.is_cpu for item in inputs if isinstance(item, torch.Tensor))
    values = [*inputs, *map(value_of, graph.graph.nodes)]
    # A fused kernel would round once, where eager rounds after each operation.
    rounds = any(isinstance(value, torch.Tensor) and value.dtype in _16_BITS for value in values)
    with (
        own_random_numbers(),
        portable_cpp() if on_cpu else contextlib.nullcontext(),
        checked_headers() if on_cpu else contextlib.nullcontext(),
        # To round as eager does, torch would point Triton at a CUDA toolkit for good, or warn that there is none.
        wrapped(compile_tasks, "_set_triton_libdevice_path_impl", lambda _: None),
        keeping_roundings() if rounds and on_cpu else contextlib.nullcontext(),
        # Torch's own caches stay out of it: a hit would skip `generate`, and a damaged entry would fail it.
        patched(autograd_config, enable_autograd_cache=False, enable_remote_autograd_cache=False),
        patched(
            config,
            fx_graph_cache=False,
            fx_graph_remote_cache=False,
            freezing=False,  # weights stay inputs
            fallback_random=True,  # the same random numbers as eager
            # With an unbacked batch, Inductor mispredicts the strides of a convolution that it made channels-last.
            layout_optimization=config.layout_optimization and not unbacked,
            _pre_fusion_custom_pass=schedule.protect,
            _post_fusion_custom_pass=schedule.postpone_writes,
            reorder_for_peak_memory=config.reorder_for_peak_memory and not overwritten,  # it would undo that
            allow_buffer_reuse=False,  # a buffer that waits for its next use is memory that eager has freed
            # On a CPU, bringing two loops together saves no launch, and keeps the tensors of both alive at once.
            reorder_for_locality=config.reorder_for_locality and not on_cpu,
            score_fusion_memory_threshold=2**62 if on_cpu else config.score_fusion_memory_threshold,
            emulate_precision_casts=config.emulate_precision_casts or rounds,
            realize_opcount_threshold=_OPERATIONS_WITH_ROUNDINGS if rounds else config.realize_opcount_threshold,
            cpp_wrapper=False,
            benchmark_harness=False,
        ),
        config.patch({**torch._inductor.list_mode_options(_MODES[mode]), "triton.cudagraphs": False}),
    ):
        table = {**select_decomp_table(), **tuning.decompositions}
        table[torch.ops.aten.gelu.default] = functools.partial(gelu, table[torch.ops.aten.gelu.default])
        table[torch.ops.aten.rsqrt.default] = rsqrt
        table[torch.ops.aten.split.Tensor] = split
        compile_fx.compile_fx(graph, inputs, inner_compile=generate, decompositions=table)
        if len(generated) != 1 or not getattr(generated[0], "source_code", None):
            raise Miss("it computes nothing that Inductor could compile")
        (code,) = generated
        if counts[0] != counts[1] or set(code.mutated_input_idxs) - set(overwritten) or code.torchbind_constants:
            raise Miss("its graph has effects that a build cannot keep")
        return Program.built(code.source_code, dict(code.constants or {}))


def _counts(graph: fx.GraphModule) -> tuple[int, int]:
    nodes = list(graph.graph.nodes)
    return sum(node.op == "placeholder" for node in nodes), len(nodes[-1].args[0])
