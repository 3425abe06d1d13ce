"""Writes down the kernels that a call would launch on a GPU, and the bytes that each would move. Nothing is computed.

Tensors are on the CPU and are never touched, so they take no memory.
"""

import contextlib
import math
from collections import Counter
from dataclasses import dataclass
from unittest import mock

import torch
from support import absent_gpu
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.dependencies import MemoryDep
from torch._inductor.virtualized import V
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
# On CUDA each is a kernel of its own, whatever it is made of on a CPU.
_NORMS = {aten.rms_norm, aten.layer_norm, aten.group_norm}
_ATTENTION = {aten.scaled_dot_product_attention, aten._scaled_dot_product_flash_attention}
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_NO_DATA = {aten.set_, aten._unsafe_view, aten.detach_}


@dataclass(frozen=True)
class Launch:
    name: str
    bytes: int


class Launches(TorchDispatchMode):
    """Takes every torch operation for one launch, which reads its arguments once and writes its results once."""

    def __init__(self):
        super().__init__()
        self.seen = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def triton(self, kernel, args):
        operations, moved, stores = kernel.next_launch
        assert kernel.fn.src.count("tl.store(") == stores, "the stores that were counted are not the kernel's"
        self.seen.append(Launch(f"Triton, {absent_gpu.index_type(kernel)}: {operations}", moved))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, op.overloadpacket
        if types:  # a trace or a build, on fake tensors
            return op(*args, **kwargs)
        if kind in _ATTENTION:  # flash attention lays its result out like the query
            result = self._note("attention", args[:3], torch.empty_like(args[0]))
            return result if kind is aten.scaled_dot_product_attention else (result, *_on_meta(op, args, kwargs)[1:])
        if kind is aten.dropout and not args[2]:  # torch 2.11 would decompose it into a copy that eager does not make
            return args[0]
        if kind in _NORMS:
            with self:
                dense = args[0].contiguous()
            return self._note(kind.__name__, (dense, args[1:]), torch.empty_like(dense))
        with self:
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if op.is_view or kind in _ALLOCATIONS or kind in _NO_DATA:
            return op(*args, **kwargs)
        if kind is aten.convolution and args[2] is not None:  # cuDNN leaves the bias to another kernel
            with self:
                return op(*args[:2], None, *args[3:]).add_(args[2][:, None, None])
        if op._schema.is_mutable:
            target = kwargs.get("out", args[0])
            return self._note(kind.__name__, args[1:] if kind is aten.copy_ else args, target)
        return self._note(kind.__name__, (args, kwargs), _on_meta(op, args, kwargs))

    def _note(self, name, arguments, results):
        read, written = (
            [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)] for tree in (arguments, results)
        )
        if any(tensor.numel() for tensor in written):
            self.seen.append(Launch(f"{name} {list(written[0].shape)}", sum(map(_bytes, (*read, *written)))))
        return results


@contextlib.contextmanager
def unnoticed_by(trace):
    """Shape Cache leaves its fast way under any dispatch mode, and `Launches` must see the way that a job takes."""
    record = trace.record

    def outside(*args, **kwargs):
        with _disable_current_modes():
            return record(*args, **kwargs)

    def other_modes():
        return sum(not isinstance(mode, Launches) for mode in _get_current_dispatch_mode_stack())

    with (
        mock.patch.object(trace, "record", outside),
        mock.patch.object(torch._C, "_len_torch_dispatch_stack", other_modes),
    ):
        yield


def _bytes(tensor):
    """A broadcast value is read once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.element_size()


def _on_meta(op, args, kwargs):
    def moved(tree, device):
        def like(tensor):
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

        return tree_map_only(torch.Tensor, like, tree)

    with _disable_current_modes():
        result = moved(op(*moved(args, "meta"), **moved(kwargs, "meta")), "cpu")
        if op is aten.convolution.default:
            return torch.empty_like(result, memory_format=absent_gpu.cudnn_layout(*args[:2]))
        return result


def describe_triton_launches():
    """From now on generated code tells each Triton kernel, before it is launched, what it does at the traced sizes."""
    call_kernel = TritonKernel.call_kernel

    def described(kernel, name, *args, **kwargs):
        nodes = list(kernel.features.scheduler_nodes())
        origins = {_source_of(origin) for node in nodes for origin in node.node.get_origins()}
        launch = ", ".join(sorted(origins - {None})) or "copy", *_bytes_and_stores(kernel, nodes)
        V.graph.wrapper_code.writeline(f"{name}.next_launch = {launch!r}")
        return call_kernel(kernel, name, *args, **kwargs)

    TritonKernel.call_kernel = described


def _source_of(node):
    op = node.meta.get("original_aten")
    return op.overloadpacket.__name__ if getattr(op, "namespace", None) == "aten" and not op.is_view else None


def _bytes_and_stores(kernel, nodes):
    """From Inductor's record of each load and store. A kernel's arguments would not do: many read a slice of one."""
    own = {name for node in nodes for name in node.get_buffer_names()}
    unstored = V.graph.removed_buffers | kernel.removed_buffers | V.graph.inplaced_to_remove | kernel.inplaced_to_remove
    reads = [access for node in nodes for access in node.read_writes.reads if access.name not in own]
    writes = [access for node in nodes for access in node.read_writes.writes if access.name not in unstored]
    return _accessed_bytes(reads) + _accessed_bytes(writes), len(writes)


def _accessed_bytes(accesses):
    """An element that a kernel reads twice comes from the cache the second time."""
    elements = Counter()
    for access in {access.normalize() for access in accesses if isinstance(access, MemoryDep)}:
        elements[access.name] += _elements(access)
    return sum(
        min(count, _traced(V.graph.get_numel(name))) * V.graph.get_dtype(name).itemsize
        for name, count in elements.items()
    )


def _elements(access):
    """A concatenation reads each part under a mask, over more addresses than the part has."""
    stored = _traced(V.graph.get_buffer(access.name).get_layout().storage_size())
    ends = {variable: length - 1 for variable, length in access.ranges.items()}
    index = access.index.expand(identity=True)
    span = 1 + _traced(index.subs(ends) - index.subs(dict.fromkeys(ends, 0)))
    return _traced(access.get_numel()) * stored // max(span, stored)


def _traced(expression):
    sizes = V.graph.sizevars
    return int((getattr(sizes, "optimization_hint", None) or sizes.size_hint)(expression))
