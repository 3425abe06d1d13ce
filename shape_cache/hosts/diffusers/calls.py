"""Makes each call of a pipeline one job.

Python looks `__call__` up on the class, and a pipeline has to keep its class. So that method is wrapped for as long as
one of its pipelines is compiled, and the others' calls pass through.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

Scope = Callable[[], contextlib.AbstractContextManager[Any]]

_lock = threading.RLock()  # a finalizer may run while it is held
_wrapped: dict[type, _Wrapped] = {}


def around_calls(pipeline: Any, scope: Scope) -> Callable[[], Any]:
    """Gives the function that undoes it, as the end of the pipeline does."""
    with _lock:
        cls = type(pipeline)
        wrapped = _wrapped[cls] = _wrapped.get(cls) or _Wrapped(cls)
        wrapped.scopes[id(pipeline)] = scope
    return weakref.finalize(pipeline, wrapped.release, id(pipeline))


class _Wrapped:
    def __init__(self, cls: Any) -> None:
        self.scopes: dict[int, Scope] = {}  # by the pipeline's id
        self._cls, self._own, method = cls, vars(cls).get("__call__"), cls.__call__

        @functools.wraps(method)
        def call(pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
            with self.scopes.get(id(pipeline), contextlib.nullcontext)():
                return method(pipeline, *args, **kwargs)

        cls.__call__ = self._call = call

    def release(self, pipeline_id: int) -> None:
        with _lock:
            del self.scopes[pipeline_id]
            if not self.scopes and vars(self._cls).get("__call__") is self._call:
                del _wrapped[self._cls], self._cls.__call__
                if self._own:
                    self._cls.__call__ = self._own
