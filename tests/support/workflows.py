"""API-format workflows: the stock loader, a chain of model nodes, and the stock KSampler."""

import itertools

from . import relative_error

COMPILE = "ShapeCacheCompile"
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
_seeds = itertools.count()


def compile_node(**settings):
    essential = {"dynamic": True, "unbacked": True, "duck_shape": False, "freeze_after_warmup": False}
    return COMPILE, {**essential, **settings}


def workflow(model, *chain, size=(256, 256), batch=1, tokens=64, cfg=1.0, frames=2, hires=None, steps=2, prefix=""):
    """`frames` are latent frames, for Wan. Each workflow gets a new seed, so that ComfyUI runs its sampler."""
    nodes = {}

    def add(name, class_type, **inputs):
        nodes[prefix + name] = {"class_type": class_type, "inputs": inputs}
        return [prefix + name, 0]

    patcher = add("loader", "UNETLoader", unet_name=f"{model}.safetensors", weight_dtype="default")
    for index, (class_type, inputs) in enumerate(chain):
        patcher = add(f"model{index}", class_type, model=patcher, **inputs)
    shape = {"width": size[0], "height": size[1], "batch_size": batch}
    if model.startswith("wan"):
        latent, width = add("empty", "EmptyHunyuanLatentVideo", length=4 * frames - 3, **shape), 4096
    else:
        latent, width = add("empty", "EmptySD3LatentImage", **shape), 64
    sampler = {"model": patcher, "seed": next(_seeds), "steps": steps, "cfg": cfg}
    sampler |= {"sampler_name": "euler", "scheduler": "simple"}
    for seed, side in enumerate(("positive", "negative")):
        sampler[side] = add(side, "RandomPrompt", tokens=tokens, width=width, seed=seed)
    latent = add("sampler", "KSampler", latent_image=latent, denoise=1.0, **sampler)
    if hires:
        latent = add("upscale", "LatentUpscaleBy", samples=latent, upscale_method="bilinear", scale_by=hires)
        latent = add("hires", "KSampler", latent_image=latent, denoise=0.6, **sampler)
    add("save", "SaveLatent", samples=latent, filename_prefix="latent")
    return nodes


def bypassed(nodes):
    """The workflow as the front end sends it when its Compile nodes are bypassed."""

    def source(value):
        while isinstance(value, list) and nodes[value[0]]["class_type"] == COMPILE:
            value = nodes[value[0]]["inputs"]["model"]
        return value

    return {
        id: {**node, "inputs": {name: source(value) for name, value in node["inputs"].items()}}
        for id, node in nodes.items()
        if node["class_type"] != COMPILE
    }


def submit_checked(server, nodes, bound=1e-4):
    """Runs the workflow and then its bypassed twin, and checks that they give the same latents."""
    job = server.submit(nodes)
    assert job.error is None, job.error
    job.bypassed = server.submit(bypassed(nodes))
    assert job.bypassed.error is None, job.bypassed.error
    assert not job.bypassed.runs
    job.difference = max(relative_error(job.latents[id], latent) for id, latent in job.bypassed.latents.items())
    assert job.difference < bound
    return job
