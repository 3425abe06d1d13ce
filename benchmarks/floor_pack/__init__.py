"""Nodes that run a model's buckets from a flat script with no check: the least host time that those calls can take."""

import contextlib
import re
import sys
from unittest import mock

import torch
from torch.nn import functional

_scripts = {}  # by the id of a block


def _ours(name):
    return next(module for other, module in sys.modules.copy().items() if other.endswith(f"shape_cache.{name}"))


def _attention(q, k, v, heads, skip_reshape):
    if not skip_reshape:
        q, k, v = (x.view(x.shape[0], x.shape[1], heads, -1).transpose(1, 2) for x in (q, k, v))
    result = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2)
    return result.reshape(result.shape[0], result.shape[1], -1)


def _script(lane, owners, found, args, kwargs):
    """The block's program with its torch calls written in, on the weights and sizes of this call."""
    _, inputs, _, given = found
    scope = {**lane.program._call.__globals__, "F": functional, "attention": _attention, "leave": lane.shortcut.leave}

    def written(match):
        number, input = int(match[1]), match[2]
        site, layer = lane.program.sites[number], owners[number]
        if site.kind == "attention":
            heads = re.search(r"\((?:3|'heads'),'value',(\d+)\)", site.target)[1]
            return f"attention(*{input}, {heads}, {'skip_reshape' in site.target})"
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

    source = _ours("compiler.source").rewritten(lane.program._source)[0]
    call = re.search(r"^( *)def call\(.*?\n((?:\1 .*\n)+)", source + "\n", re.MULTILINE)[2]
    call = re.sub(
        r"operations\[(\d+)\]\((?:owners\[\d+\]|visit), (.*), \([^\n]*?\)\)$", written, call, flags=re.MULTILINE
    )
    call = re.sub(r"^( *)(assert_\w+\(|raise RuntimeError).*$", r"\1pass", call, flags=re.MULTILINE)
    entry = f"leave(call([{', '.join(map(place, inputs))}]), ({', '.join(map(place, given))},))"
    text = f"def call(args):\n{call}\ndef forward(*args, **kwargs):\n    return {entry}\n"
    return _ours("compiler.loading").load("flat", text, scope).forward


class _Node:
    FUNCTION, CATEGORY, RETURN_TYPES = "run", "benchmarks", ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",)}}

    def run(self, model):
        def sample(executor, guider, *args, **kwargs):
            with self.sampling(guider.model_patcher.model):
                return executor(guider, *args, **kwargs)

        model = model.clone()
        model.add_wrapper("sampler_sample", sample)
        return (model,)


class WriteFlatScripts(_Node):
    """After a Compile node."""

    def sampling(self, model):
        take_lane = _ours("dispatch").take_lane

        def writing(run, lanes, block, forward, args, kwargs):
            for lane in lanes:
                inspected = id(block) not in _scripts and lane.shortcut.inspect(block._modules)
                if inspected and (found := lane.shortcut.enter(block, forward, args, kwargs, inspected[0])):
                    _scripts[id(block)] = _script(lane, inspected[1], found, args, kwargs)
            return take_lane(run, lanes, block, forward, args, kwargs)

        _scripts.clear()
        return mock.patch.object(_ours("dispatch"), "take_lane", writing)


class RunFlatScripts(_Node):
    """In the place of the Compile node, in the same workflow."""

    @contextlib.contextmanager
    def sampling(self, model):
        with contextlib.ExitStack() as stack:
            for block in model.modules():
                if id(block) in _scripts:
                    stack.enter_context(mock.patch.dict(vars(block), forward=_scripts[id(block)]))
            yield


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (WriteFlatScripts, RunFlatScripts)}
