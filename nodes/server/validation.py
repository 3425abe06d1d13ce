"""ComfyUI repeats a node's own refusal for each input that it has looked at. This leaves the wrong one."""

from __future__ import annotations

import contextlib
import functools
import re
from typing import Any

import execution


def name_only_wrong_inputs() -> None:
    validate = execution.validate_inputs

    @functools.wraps(validate)
    async def validate_inputs(*args: Any, **kwargs: Any) -> Any:
        result = await validate(*args, **kwargs)
        with contextlib.suppress(LookupError, TypeError, AttributeError):  # another ComfyUI, whose errors then stay
            _, prompt, id = args[:3]
            if result[1] and prompt[id]["class_type"].startswith("ShapeCache"):
                _merge(result[1])
        return result

    execution.validate_inputs = validate_inputs


def _merge(errors: list[dict[str, Any]]) -> None:
    own = {it["extra_info"]["input_name"]: it for it in errors if it["type"] == "custom_validation_failed"}
    for name, error in list(own.items())[:1]:
        message = error["details"].removeprefix(f"{name} - ")
        wrong = next((word for word in re.findall(r"\w+", message) if word in own), name)
        others = [it for it in errors if it not in own.values()]
        errors[:] = [*others, {**own[wrong], "message": message, "details": f"{wrong} - {message}"}]
