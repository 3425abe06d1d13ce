"""Keeps a trace or a build from other threads, and lets it be given up. Torch takes the process to be its own."""

from __future__ import annotations

import contextlib
import functools
import random
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from ..errors import Miss, summary

given_up: ContextVar[threading.Event | None] = ContextVar("given up", default=None)


class GivenUp(BaseException):
    """Not an Exception, which torch would take for a fault of the block."""


def checkpoint() -> None:
    if (event := given_up.get()) and event.is_set():
        raise GivenUp


@contextlib.contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[..., Any], *, everywhere: bool = False) -> Iterator[None]:
    """This thread's calls go to `wrapper`, with the original first. Where this torch has no such function, none do."""
    original, threads = getattr(owner, name, None), [threading.get_ident()]
    if original is None:
        yield
        return

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        is_ours = threading.get_ident() in threads or (everywhere and threads)
        return wrapper(original, *args, **kwargs) if is_ours else original(*args, **kwargs)

    setattr(owner, name, replacement)
    try:
        yield
    finally:
        threads.clear()  # a module that was imported meanwhile may have kept the replacement
        if getattr(owner, name) is replacement:
            setattr(owner, name, original)


@contextlib.contextmanager
def tracing_alone() -> Iterator[None]:
    """Torch would put each random state back afterwards, so that other threads drew their numbers twice."""
    from torch._dynamo import symbolic_convert, trace_rules
    from torch._dynamo.variables import misc, user_defined
    from torch.fx import _symbolic_trace

    trace_rules.get_torch_obj_rule_map()  # it is made once, and must get torch's own functions
    drawn: list[Miss] = []

    def refuse(*_: Any) -> None:
        drawn.append(Miss("it draws random numbers"))
        raise drawn[0]

    places: list[tuple[Any, str, Callable[..., Any]]] = [
        *((owner, "set_rng_state", _skipped) for owner in (torch, torch.random, torch.cuda, torch.xpu)),
        (random, "setstate", _skipped),
        *((owner, "call_random_fn", refuse) for owner in (misc, user_defined)),  # which would draw one
        (torch.compiler, "_compile_session_context", lambda _: contextlib.nullcontext()),  # sets `is_compiling`
        (_symbolic_trace._Patcher, "patch_method", _unless_on_modules),
        (symbolic_convert.InstructionTranslatorBase, "step", _after_checkpoint),
        (torch.fx.Interpreter, "run_node", _after_checkpoint),
    ]
    with contextlib.ExitStack() as stack:
        for place in places:
            stack.enter_context(wrapped(*place))
        try:
            yield
        except Exception:
            checkpoint()  # the job that has begun may be the cause
            if drawn:
                raise Miss(summary(drawn[0])) from None  # without the stack that Dynamo has added to it
            raise


@contextlib.contextmanager
def own_random_numbers() -> Iterator[None]:
    """Inductor times kernels on random tensors, which must not change what a seed gives."""
    with (
        wrapped(torch, "randn", _with_own_generator),
        wrapped(torch, "randint", _with_own_generator),
        wrapped(
            torch,
            "randn_like",
            lambda _, like, **options: _with_own_generator(torch.empty_like(like, **options).normal_, like=like),
        ),
    ):
        yield


def _with_own_generator(draw: Callable[..., Any], *args: Any, like: Any = None, **options: Any) -> Any:
    device = torch.device(options.get("device") or (torch.get_default_device() if like is None else like.device))
    if device.type == "cpu" or (device.type != "meta" and torch.get_device_module(device).is_available()):
        options.setdefault("generator", torch.Generator(device))
    return draw(*args, **options)


def _skipped(*_: Any, **__: Any) -> None:
    pass


def _unless_on_modules(patch: Callable[..., None], patcher: Any, cls: type, *args: Any, **kwargs: Any) -> None:
    """FX replaces every module's call, which a graph of torch operations has no need of."""
    if cls is not nn.Module:
        patch(patcher, cls, *args, **kwargs)


def _after_checkpoint(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    checkpoint()
    return step(*args, **kwargs)
