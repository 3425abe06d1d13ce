"""Runs a model call, and runs it again: compiled if it fits in memory only so, eagerly if a bucket spoilt an input."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..blocks.dense import is_too_broadcast
from ..errors import Unrepeatable
from ..reporting.meter import ModelCall
from ..util.headroom import with_headroom
from .run import Run


def run_model(run: Run, step: ModelCall, model: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """A block cannot be repeated by itself, since eager may have overwritten half of its input."""
    process = run.model.host.process
    may_compile = run.model.part != "vae"  # else the host falls back to tiles
    spare = _copied if process.may_write_inputs and _is_at_risk(run, step, may_compile) else _with_own_lists
    spare_args, spare_kwargs = [*map(spare, args)], {name: spare(value) for name, value in kwargs.items()}
    try:
        return with_headroom(model, args, kwargs)
    except Exception as error:
        failure = str(error) if isinstance(error, Unrepeatable) else None
        if not (failure or (may_compile and step.was_eager_by_choice and process.is_out_of_memory(error))):
            raise
    gc.collect()  # the error's frames hold the activations
    process.after_failed_call()
    if failure:  # the bucket has been set aside for this run
        run.record.note(f"{failure} The step was run again.")
        return run_model(run, step, model, spare_args, spare_kwargs)
    step.case.needs_compiling, step.was_eager_by_choice = True, False
    run.compile_from_now_on()
    return model(*spare_args, **spare_kwargs)


def _is_at_risk(run: Run, step: ModelCall, may_compile: bool) -> bool:
    """Whether it could be repeated after the model has written to an argument."""
    if may_compile and _may_run_eagerly(run, step):
        return True
    # A host's model hands its blocks tensors of its own making. A bare module may hand on its arguments.
    return not run.model.host.layers.manages_weights and any(bucket.overwrites for bucket in run.model.live_buckets())


def _may_run_eagerly(run: Run, step: ModelCall) -> bool:
    """By choice, and so run out of memory."""
    if not run.may_choose_eager or not (run.settings.background or run.model.store.config.measure):
        return False
    verdicts = [pace.verdict for pace in step.case.paces.copy().values()]
    return not (step.case.was_compiled and all(verdict and not verdict.is_slower for verdict in verdicts))


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value if is_too_broadcast(value) else value.clone()
    return _with_own_lists(value)


def _with_own_lists(value: Any) -> Any:
    """A UNet takes the ControlNet's results out of their lists."""
    if type(value) is dict:
        return {name: item.copy() if type(item) is list else item for name, item in value.items()}
    return value.copy() if type(value) is list else value
