"""Nodes that run a model's buckets from a flat script with no check: the least host time that those calls can take."""

import re
import sys
from unittest import mock

import torch
from torch.nn import functional

_view = torch._C._dynamo.guards._reinterpret_tensor
_scripts = {}  # by block


def _ours(name):
    return next(module for other, module in sys.modules.copy().items() if other.endswith(f"shape_cache.{name}"))


def _attention(site, input):
    """Its heads are split and joined by views that need no dispatch."""
    heads = int(re.search(r"\((?:3|'heads'),'value',(\d+)\)", site.target)[1])
    batch, tokens, features = site.sizes
    width, qkv = f"{features} // {heads}", [f"{input}[{index}]" for index in range(3)]
    if "skip_reshape" not in site.target:
        for index, (sizes, (outer, middle, _)) in enumerate(site.layouts):
            layout = f"({batch}, {heads}, {sizes[1]}, {width}), ({outer}, {width}, {middle}, 1)"
            qkv[index] = f"reinterpret_tensor({qkv[index]}, {layout}, 0)"
    result = f"F.scaled_dot_product_attention({', '.join(qkv)})"
    return f"joined({result}, {site.shape}, (({tokens}) * {features}, {features}, 1))"


def _joined(result, sizes, strides):
    is_by_token = result.stride(2) == strides[1]
    return _view(result, sizes, strides, 0) if is_by_token else result.transpose(1, 2).flatten(2)


def _script(lane, owners, found, args, kwargs):
    """The block's program with its torch calls written in, on the weights and sizes of this call."""
    _, inputs, _, given = found
    scope = {**lane.program._call.__globals__, "F": functional, "joined": _joined, "leave": lane.shortcut.leave}
    scope["reinterpret_tensor"] = _view

    def written(match):
        number = int(match[1])
        site, layer = lane.program.sites[number], owners[number]
        input = site.input
        if site.kind == "attention":
            return _attention(site, input)
        scope[f"w{number}"], scope[f"b{number}"] = layer.weight, layer.bias
        if site.kind == "weights":
            return f"(w{number}, b{number})"
        if isinstance(layer, torch.nn.Conv2d):
            text = f"F.conv2d({input}, w{number}, {{}}, {layer.stride}, {layer.padding})"
            return f"({text.format(None)}, b{number})" if site.kind == "unbiased" else text.format(f"b{number}")
        input = f"torch._C._nn.gelu_({input}, approximate='tanh')" if site.kind == "gelu_tanh" else input
        return f"F.linear({input}, w{number}, b{number})"

    def place(value):
        places = [*(f"args[{index}]" for index in range(len(args))), *(f"kwargs[{name!r}]" for name in kwargs)]
        for name, argument in zip(places, (*args, *kwargs.values()), strict=True):
            if isinstance(argument, torch.Tensor) and isinstance(value, torch.Tensor):
                if value is argument:
                    return name
                if not argument.is_contiguous() and value.shape == argument.shape and value.equal(argument):
                    return f"{name}.contiguous()"
        scope[name := f"constant{len(scope)}"] = value
        return name

    call = lane.program._call_source.partition("\n")[2]
    call = re.sub(r"operations\[(\d+)\]\(.*", written, call)
    call = re.sub(r"^( *)(assert_\w+\(|raise RuntimeError).*$", r"\1pass", call, flags=re.MULTILINE)
    entry = f"leave(call([{', '.join(map(place, inputs))}]), ({', '.join(map(place, given))},))"
    text = f"def call(args):\n{call}\ndef forward(*args, **kwargs):\n    return {entry}\n"
    return _ours("compiler.loading").load("flat", text, scope).forward


class _Node:
    FUNCTION, CATEGORY, RETURN_TYPES = "run", "benchmarks", ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",)}}


class WriteFlatScripts(_Node):
    """After a Compile node."""

    def run(self, model):
        take_lane = _ours("runtime.dispatch").take_lane

        def writing(run, lanes, block, forward, args, kwargs):
            for lane in lanes:
                inspected = block not in _scripts and lane.shortcut.inspect(block._modules)
                if inspected and (found := lane.shortcut.enter(block, forward, args, kwargs, inspected[0])):
                    _scripts[block] = _script(lane, inspected[1], found, args, kwargs)
            return take_lane(run, lanes, block, forward, args, kwargs)

        def sample(executor, *args, **kwargs):
            _scripts.clear()
            with mock.patch.object(_ours("runtime.dispatch"), "take_lane", writing):
                return executor(*args, **kwargs)

        return _wrapped(model, "sampler_sample", sample)


class RunFlatScripts(_Node):
    """In the place of the Compile node, in the same workflow."""

    def run(self, model):
        def apply_model(executor, *args, **kwargs):
            for block, script in _scripts.items():
                block.__dict__["forward"] = script
            try:
                return executor(*args, **kwargs)
            finally:
                for block in _scripts:
                    del block.__dict__["forward"]

        return _wrapped(model, "apply_model", apply_model)


def _wrapped(model, kind, wrapper):
    model = model.clone()
    model.add_wrapper(kind, wrapper)
    return (model,)


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (WriteFlatScripts, RunFlatScripts)}
