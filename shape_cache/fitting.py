"""Runs a step a second time: compiled, if it fits in memory only so, or eagerly, if its bucket has spoilt an input."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any

from .errors import Unrepeatable
from .headroom import with_headroom
from .meter import ModelCall
from .run import Run


def may_run_eagerly(run: Run, step: ModelCall) -> bool:
    """Whether this model call could run out of memory in a block that is eager by choice."""
    if not run.may_choose_eager or not (run.settings.background or run.model.store.config.measure):
        return False
    verdicts = [pace.verdict for pace in step.case.paces.copy().values()]
    return not (step.case.was_compiled and all(verdict and not verdict.is_slower for verdict in verdicts))


def compiled_if_need_be(
    run: Run, step: ModelCall, model: Callable[..., Any], args: Any, kwargs: dict[str, Any], spare: Callable[[Any], Any]
) -> Any:
    """The model call's result. `spare` gives an argument in a form that the first attempt cannot change.

    A block cannot be repeated by itself, since eager may have overwritten half of its input.
    """
    spare_args, spare_kwargs = [*map(spare, args)], {name: spare(value) for name, value in kwargs.items()}
    try:
        return with_headroom(model, args, kwargs)
    except Exception as error:
        failure = str(error) if isinstance(error, Unrepeatable) else None
        if not (failure or (step.was_eager_by_choice and run.model.host.is_out_of_memory(error))):
            raise
    gc.collect()  # the error's frames hold the activations
    run.model.host.after_failed_call()
    if failure:  # the bucket has been set aside for this run
        run.note(f"{failure} The step was run again.")
        return compiled_if_need_be(run, step, model, spare_args, spare_kwargs, spare)
    step.case.needs_compiling, step.was_eager_by_choice = True, False
    run.compile_from_now_on()
    return model(*spare_args, **spare_kwargs)
