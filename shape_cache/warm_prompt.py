"""Turns an API workflow into a prompt that warms its samplers' models and makes no picture."""

from __future__ import annotations

from typing import Any

from .errors import WarmListError

Prompt = dict[str, Any]
NODE = "ShapeCacheWarmUp"


def warm_up_prompt(workflow: Any, lists: dict[str, str]) -> Prompt:
    """A Warm-up node in the place of each sampler or guider that a Compile node feeds, and what those need."""
    workflow = workflow.get("prompt", workflow) if isinstance(workflow, dict) else workflow
    nodes = workflow.values() if isinstance(workflow, dict) else [None]
    if not all(
        isinstance(node, dict) and "class_type" in node and isinstance(node.get("inputs"), dict) for node in nodes
    ):
        raise WarmListError("The workflow is not in API format. In ComfyUI, save it with Export (API).")
    vaes = (node["inputs"].get("vae") for node in nodes if node["class_type"] == "VAEDecode")
    vae = next((link for link in vaes if _is_fed_by(workflow, link, "ShapeCacheCompileVAE")), None)
    prompt: Prompt = {}
    for id, node in workflow.items():
        given = node["inputs"]
        links = {"model": given.get("model"), "positive": given.get("positive", given.get("conditioning"))}
        samples = "latent_image" in given or node["class_type"].endswith("Guider")
        if samples and _is_link(links["positive"]) and _is_fed_by(workflow, links["model"], "ShapeCacheCompile"):
            links = {
                name: link for name, link in {**links, "negative": given.get("negative"), "vae": vae}.items() if link
            }
            prompt |= {other: workflow[other] for other in _ancestors(workflow, list(links.values()))}
            prompt[f"warm-up {id}"] = {"class_type": NODE, "inputs": {**links, **lists}}
    if not prompt:
        raise WarmListError("No sampler or guider in the workflow gets its model from a Compile (Shape Cache) node.")
    return prompt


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
