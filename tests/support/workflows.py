"""API-format workflows: a loader, a chain of model nodes, and the stock KSampler."""

import itertools
import json

import pytest

from . import relative_error
from .probe_pack.families import EXTRAS, FAMILIES, TEXT_WIDTH
from .versions import BACKED

COMPILE, COMPILE_VAE, COMPILE_CONTROLNET = "ShapeCacheCompile", "ShapeCacheCompileVAE", "ShapeCacheCompileControlNet"
_LINKS = {COMPILE: "model", COMPILE_VAE: "vae", COMPILE_CONTROLNET: "control_net"}
EDITING_TRACE = [
    {"size": (256, 256)},
    {"size": (256, 256)},
    {"size": (384, 256)},
    {"size": (256, 384)},
    {"size": (320, 320)},
    {"batch": 2},
    {"batch": 3},
    {"tokens": 77},
    {"cfg": 3.0},
    {"size": (128, 128)},
    {"size": (256, 256)},
]
ONE_SIZE = {"size": (128, 128), "frames": 1, "tokens": 8, "steps": 4}
seeds = itertools.count()


def compile_node(class_type=COMPILE, **settings):
    essential = {"dynamic": True, "unbacked": True, "duck_shape": False, "freeze_after_warmup": False}
    return class_type, essential | settings


def waiting_node(class_type=COMPILE, **settings):
    """Its job waits for its builds, so that they are counted in the server."""
    return compile_node(class_type, background=False, **settings)


class Graph(dict):
    """A workflow in the making."""

    def __init__(self, prefix=""):
        self.prefix = prefix

    def add(self, name, class_type, /, **inputs):
        self[self.prefix + name] = {"class_type": class_type, "inputs": inputs}
        return [self.prefix + name, 0]

    def chain(self, name, link, source, nodes):
        """Passes `source` through the input `link` of each (class type, inputs)."""
        for index, (class_type, inputs) in enumerate(nodes):
            source = self.add(f"{name}{index}", class_type, **{link: source}, **inputs)
        return source


def lora(name, strength=1.0, loader="LoraLoaderModelOnly"):
    return loader, {"lora_name": f"{name}.safetensors", "strength_model": strength}


def kjnode(name, **inputs):
    return "KJNode", {"name": name, "inputs": json.dumps(inputs)}


def swap_pack(comfyui, pack):
    if not (folder := comfyui / "custom_nodes" / pack).is_dir():
        pytest.skip(f"Block swap was NOT tested with {pack}: it is not in this ComfyUI's custom_nodes.")
    return folder


def swap_node(server, pack, name, **inputs):
    swap_pack(server.comfyui, pack)
    return "SwapNode", {"pack": pack, "name": name, "inputs": json.dumps(inputs)}


def packed(family, types, **options):
    """As `small`, with ComfyUI-GGUF's layers."""
    return "PackedModel", {"family": family, "types": types, **options}


def small(family, **options):
    """For `workflow`: the loader of a small model that has no checkpoint."""
    return "SmallModel", {"family": family, **options}


def workflow(model, *chain, size=(256, 256), batch=1, tokens=64, cfg=1.0, frames=2, hires=None, steps=2, prefix=""):
    """`model` is a checkpoint's name, or a loader. `frames` are latent frames, and `size` is 8 times the latent's.

    Each workflow gets a new seed, so that ComfyUI runs its sampler.
    """
    nodes = Graph(prefix)
    add = nodes.add
    if isinstance(model, str):
        model = "UNETLoader", {"unet_name": f"{model}.safetensors", "weight_dtype": "default"}
    patcher = nodes.chain("model", "model", add("loader", model[0], **model[1]), chain)
    shape, width = {"width": size[0], "height": size[1], "batch_size": batch}, TEXT_WIDTH
    if family := model[1].get("family"):
        frames *= family in FAMILIES | EXTRAS and (FAMILIES | EXTRAS)[family].video
        latent = add("empty", "RandomLatent", batch=batch, frames=frames, width=size[0] // 8, height=size[1] // 8)
    elif model[1]["unet_name"].startswith("wan"):
        latent, width = add("empty", "EmptyHunyuanLatentVideo", length=4 * frames - 3, **shape), 4096
    else:
        latent = add("empty", "EmptySD3LatentImage", **shape)
    sampler = {"model": patcher, "seed": next(seeds), "steps": steps, "cfg": cfg}
    sampler |= {"sampler_name": "euler", "scheduler": "simple"}
    for seed, side in enumerate(("positive", "negative")):
        sampler[side] = add(side, "RandomPrompt", tokens=tokens, width=width, seed=seed, masked=family == "LTXV")
    latent = add("sampler", "KSampler", latent_image=latent, denoise=1.0, **sampler)
    if hires:
        latent = add("upscale", "LatentUpscaleBy", samples=latent, upscale_method="bilinear", scale_by=hires)
        latent = add("hires", "KSampler", latent_image=latent, denoise=0.6, **sampler)
    add("save", "SaveLatent", samples=latent, filename_prefix="latent")
    return nodes


def with_controlnets(nodes, family, *chains, strength=0.8):
    """Applies one ControlNet for each chain of ControlNet nodes. They have the same architecture and other weights."""
    sampler, hint = nodes["sampler"]["inputs"], nodes.add("hint", "RandomImage", height=64, width=64)
    for index, chain in enumerate(chains):
        loaded = nodes.add(f"control{index}", "SmallControlNet", family=family, seed=index + 1)
        inputs = {"control_net": nodes.chain(f"control{index}-", "control_net", loaded, chain), "image": hint}
        inputs |= {"positive": sampler["positive"], "negative": sampler["negative"], "strength": strength}
        id, _ = nodes.add(f"apply{index}", "ControlNetApplyAdvanced", start_percent=0.0, end_percent=1.0, **inputs)
        sampler.update(positive=[id, 0], negative=[id, 1])
    return nodes


def vae_workflow(kind, *chain, encode=False, tiled=False, size=(64, 64), batch=1, frames=1, width=32):
    """Decodes a random latent, or encodes random pictures. `frames` are latent frames, for the kind "video"."""
    nodes = Graph()
    inputs = {"vae": nodes.chain("vae", "vae", nodes.add("loader", "SmallVAE", kind=kind, width=width), chain)}
    if tiled:
        inputs |= {"tile_size": 64, "overlap": 0, "temporal_size": 64, "temporal_overlap": 8}
    video, coder = kind == "video", f"VAE{'Encode' if encode else 'Decode'}{'Tiled' * tiled}"
    if encode:
        count = 4 * frames - 3 if video else batch
        pixels = nodes.add("input", "RandomImage", batch=count, width=size[0], height=size[1], seed=next(seeds))
        result = nodes.add("coder", coder, pixels=pixels, **inputs)
    else:
        shape = {
            "channels": 16 if video else 4,
            "frames": frames * video,
            "width": size[0] // 8,
            "height": size[1] // 8,
        }
        latent = nodes.add("input", "RandomLatent", batch=batch, seed=next(seeds), **shape)
        result = nodes.add("result", "ImageAsLatent", image=nodes.add("coder", coder, samples=latent, **inputs))
    nodes.add("save", "SaveLatent", samples=result, filename_prefix="latent")
    return nodes


def family_jobs(family, settings=(), later=compile_node, **options):
    """A warm-up job, in which several sizes are equal by chance, and then the edits that it must cover."""
    video = family in FAMILIES and FAMILIES[family].video
    edits = [
        {"size": (128, 128), "tokens": 64},
        {"size": (208, 144) if family == "HunyuanVideo" else (200, 152), "tokens": 77},  # odd latents; it takes none
        {"size": (96, 272), "tokens": 256, "batch": 2},
        {"size": (128, 128), "tokens": 261, "batch": 3, "cfg": 7.0},
        {"size": (128, 128), "tokens": 300, "cfg": 7.0},
        {"size": (144, 112), "tokens": 5},
        *({"size": (96, 80), "frames": frames} for frames in (1, 3, 5, 9) if video),
    ]
    nodes = [waiting_node, *[waiting_node if BACKED else later] * (len(edits) - 1)]
    return [
        workflow(small(family, **options), node(**dict(settings)), **edit)
        for node, edit in zip(nodes, edits, strict=True)
    ]


def bypassed(nodes):
    """The workflow as the front end sends it when its Compile nodes are bypassed."""

    def source(value):
        while isinstance(value, list) and nodes[value[0]]["class_type"] in _LINKS:
            value = nodes[value[0]]["inputs"][_LINKS[nodes[value[0]]["class_type"]]]
        return value

    return {
        id: {**node, "inputs": {name: source(value) for name, value in node["inputs"].items()}}
        for id, node in nodes.items()
        if node["class_type"] not in _LINKS
    }


def with_and_without(server, nodes, bound=1e-4, effect=1e-2):
    """The checked job, having also checked that the nodes between its loader and its sampler change the picture."""
    job = submit_checked(server, nodes, bound)
    nodes["sampler"]["inputs"]["model"] = ["loader", 0]
    assert relative_error(job.latents["save"], server.submit(nodes).latents["save"]) > effect
    return job


def submit_checked(server, nodes, bound=1e-4):
    """Runs the workflow and then its bypassed twin, and checks that they give the same latents."""
    job = server.submit(nodes)
    assert job.error is None, _trace_of(job.error)
    job.bypassed = server.submit(bypassed(nodes))
    assert job.bypassed.error is None, _trace_of(job.bypassed.error)
    assert not job.bypassed.runs
    job.difference = max(relative_error(job.latents[id], latent) for id, latent in job.bypassed.latents.items())
    assert job.difference < bound, job.difference
    return job


def _trace_of(error):
    return "".join([*error.get("traceback", [])[-4:], error.get("exception_message", "cancelled")])
