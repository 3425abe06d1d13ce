"""Turns an API workflow into a prompt that warms its samplers' models and makes no picture."""

from __future__ import annotations

from typing import Any

from ..errors import WarmListError

Prompt = dict[str, Any]
NODE = "ShapeCacheWarmUp"
_PROMPTS = ("positive", "conditioning", "cond1")  # as samplers and guiders name theirs


def warm_up_prompt(workflow: Any, lists: dict[str, str]) -> Prompt:
    """A Warm-up node in the place of each sampler or guider that a Compile node feeds, and what those need."""
    match workflow:
        case {"prompt": dict(inner)} if "class_type" not in inner:  # the body of a request, not a node of that name
            workflow = inner
    if not (isinstance(workflow, dict) and all(map(_is_node, workflow.values()))):
        raise WarmListError("The workflow is not in API format. In ComfyUI, save it with Export (API).")
    prompt: Prompt = {}
    for id, node in workflow.items():
        given = node["inputs"]
        links = {"model": given.get("model"), "positive": next(filter(None, map(given.get, _PROMPTS)), None)}
        samples = "latent_image" in given or node["class_type"].endswith("Guider")
        if samples and _is_link(links["positive"]) and _is_fed_by(workflow, links["model"], "ShapeCacheCompile"):
            links = {
                name: link
                for name, link in {**links, "negative": given.get("negative"), "vae": _vae_after(workflow, id)}.items()
                if link
            }
            prompt |= {other: workflow[other] for other in _ancestors(workflow, list(links.values()))}
            prompt[f"warm-up {id}"] = {"class_type": NODE, "inputs": {**links, **lists}}
    if not prompt:
        raise WarmListError("No sampler or guider in the workflow gets its model from a Compile (Shape Cache) node.")
    return prompt


def _vae_after(workflow: Prompt, sampler: str) -> Any:
    """That of the nearest decode, if it is compiled."""
    decodes = [node["inputs"] for node in workflow.values() if node["class_type"].startswith("VAEDecode")]
    before = [(_ancestors(workflow, [inputs.get("samples")]), inputs.get("vae")) for inputs in decodes]
    _, vae = min((pair for pair in before if sampler in pair[0]), key=lambda pair: len(pair[0]), default=((), None))
    return vae if _is_fed_by(workflow, vae, "ShapeCacheCompileVAE") else None


def _is_node(value: Any) -> bool:
    return (
        isinstance(value, dict) and isinstance(value.get("class_type"), str) and isinstance(value.get("inputs"), dict)
    )


def _is_link(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str)


def _is_fed_by(workflow: Prompt, link: Any, class_type: str) -> bool:
    return any(workflow[id]["class_type"] == class_type for id in _ancestors(workflow, [link]))


def _ancestors(workflow: Prompt, links: list[Any]) -> set[str]:
    found: set[str] = set()
    while links:
        link = links.pop()
        if _is_link(link) and link[0] in workflow and link[0] not in found:
            found.add(link[0])
            links += workflow[link[0]]["inputs"].values()
    return found
