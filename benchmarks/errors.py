"""Measures in a real ComfyUI how far a 16-bit job of 20 steps ends from eager's, and eager's from itself."""

import argparse
import statistics

from figures import add_device_arguments, print_table
from host import comfyui_or_exit, kjnodes, new_server
from peers import CONTENDERS, OURS
from support import relative_error
from support.workflows import small, waiting_node, workflow

CASES = {"SDXL": ("SDXL of one width", 7.0), "Flux": ("Flux", 1.0)}  # with the guidance
SEEDS = range(3)


def latents(server, family, cfg, dtype, *chain, batch=1):
    """The first picture of each seed, which has the same noise at any batch."""
    for seed in SEEDS:
        nodes = workflow(small(family, dtype=dtype), *chain, size=(64, 64), tokens=16, steps=20, cfg=cfg, batch=batch)
        nodes["sampler"]["inputs"]["seed"] = seed
        job = server.submit(nodes)
        if job.error or (job.runs and not job.compiled):
            raise RuntimeError(job.error or job.reasons)
        yield job.latents["save"][:1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=[OURS, "KJNodes static"])
    add_device_arguments(parser)
    parser.set_defaults(dtype="bfloat16")
    options = parser.parse_args()
    nodes, rows = CONTENDERS | {OURS: waiting_node()}, {}
    with new_server(options, kjnodes(comfyui_or_exit()), dynamic_vram=False, SHAPE_CACHE_MEASURE="false") as server:
        for name in options.only:
            case = server, *CASES[name], options.dtype
            eager, found = list(latents(*case)), {"Eager at batch 2": list(latents(*case, batch=2))}
            found |= {contender: list(latents(*case, nodes[contender])) for contender in options.contenders}
            rows[name] = {
                key: f"{statistics.median(map(relative_error, own, eager)):.1e}" for key, own in found.items()
            }
            print(name, rows[name], flush=True)
    print_table("Error against eager at batch 1", rows)


if __name__ == "__main__":
    main()
