"""Measures one sampling step in a real ComfyUI by what a GPU would feel: host time, peak memory, GGUF speed.

The part `speed` is for a GPU, with `--full-size`.
"""

import argparse
import functools
import math
from pathlib import Path
from typing import NamedTuple

from figures import GGUF_TYPES, add_device_arguments, against_eager, print_table
from host import comfyui_or_exit, kjnodes, new_server
from peers import CONTENDERS, OURS
from support import relative_error
from support.workflows import packed, small, waiting_node, workflow

FLOOR = "Floor"
LORA, OFFLOADED, OVERRIDE = ("RandomLora", {}), ("Offloaded", {"share": 0.5}), ("PlainOverride", {})
IN_PIECES = {  # a replaced method, as KJNodes' NAG has it, and an attn2_patch
    "Wan": ("ReplacedCrossAttention", {}),
    "SDXL": ("ContextPatch", {}),
}
SETTLING = 12  # jobs at most, until Shape Cache has timed its buckets and runs no block eagerly for that


class Case(NamedTuple):
    loader: tuple
    job: dict
    chain: tuple = ()
    has_peers: bool = True  # they build again for each offloaded layer
    has_floor: bool = False


def host_cases(options):
    job = {"size": (64, 64), "frames": 1, "tokens": 16, "steps": 10}
    for name, family in {"Flux": "deep Flux", "Wan": "deep Wan", "SDXL": "SDXL of one width"}.items():
        loader = small(family, dtype=options.dtype)
        yield name, Case(loader, job, has_floor=True)
        yield f"{name}, merged LoRA", Case(loader, job, (LORA,))
        yield f"{name}, LoRA, half offloaded", Case(loader, job, (LORA, OFFLOADED), has_peers=False)
        if patch := IN_PIECES.get(name):
            yield f"{name}, in pieces", Case(loader, job, (patch,), has_peers=False)


def memory_cases(options):
    jobs = {"Wan": ("narrow Wan", {"frames": 4}), "Flux": ("Flux of width 256", {"size": (1024, 1024)})}
    for name, (family, job) in jobs.items():
        case = Case(small(family, dtype=options.dtype), {"size": (512, 512), "steps": 1, **job})
        yield name, case
        yield f"{name}, attention override", case._replace(chain=(OVERRIDE,))
        if patch := IN_PIECES.get(name):
            yield f"{name}, in pieces", case._replace(chain=(patch,), has_peers=False)


def gguf_cases(options):
    for name in GGUF_TYPES:
        case = Case(packed("Flux of width 1024", name, dtype=options.dtype), {"tokens": 16, "steps": 3})
        yield name, case
        yield f"{name}, LoRA", case._replace(chain=(LORA,))


def speed_cases(options):
    image = {"size": (1024, 1024), "tokens": 512} if options.full_size else {"size": (64, 64)}
    image["steps"] = 5  # so that the median is past the two that set a job up
    video = {"size": (832, 480), "frames": 21, "tokens": 512} if options.full_size else image
    families = {"Flux": ("Flux", image), "Wan": ("Wan", video), "SDXL": ("one-level UNet", image | {"cfg": 7.0})}
    for name, (family, job) in families.items():
        yield name, Case(small(f"full-size {name}" if options.full_size else family, dtype=options.dtype), job)
    case = Case(
        packed("full-size Flux" if options.full_size else "Flux of width 256", "Q4_K", dtype=options.dtype), image
    )
    yield "GGUF", case
    yield "GGUF, LoRA", case._replace(chain=(LORA,))


# The table's title, its cases, the figure, eager's unit with its scale, and the rounds.
PARTS = {
    "host": ("Host time against eager", host_cases, "host", ("ms", 1e3), 7),
    "memory": ("Peak memory against eager", memory_cases, "bytes", ("MB", 1e-6), 1),
    "gguf": ("Speed on GGUF against eager", gguf_cases, "seconds", ("ms", 1e3), 7),
    "speed": ("Speed against eager", speed_cases, "seconds", ("ms", 1e3), 3),
}


def compare(server, case, figure, names, rounds):
    def nodes(*chain):
        return workflow(case.loader, *case.chain, *chain, **case.job)

    def submit(graph):
        job = server.submit(graph)
        if job.error:
            raise RuntimeError(job.error.get("exception_message", "cancelled").strip())
        return job

    def difference(node):
        compiled, eager = nodes(node), nodes()
        eager["sampler"]["inputs"]["seed"] = compiled["sampler"]["inputs"]["seed"]
        return relative_error(*(submit(graph).latents["save"] for graph in (compiled, eager)))

    def measure(node):
        job = submit(nodes(node, ("Measured", {"memory": figure == "bytes", "beside_eager": True})))
        if job.runs and not job.compiled:
            print(f"    {job.reasons}")
        measured = server.request("/probe/measured")
        return measured[figure], measured[f"eager {figure}"]

    contenders = {}
    for name in (name for name in names if name == OURS or case.has_peers):
        node = CONTENDERS[name]
        if not server.request(f"/object_info/{node[0]}"):
            print(f"  {name} is not installed in this ComfyUI, or does not load")
            continue
        try:
            if name == OURS:  # in the job, which on a GPU takes all cores. The worker builds what is left
                server.submit(nodes(waiting_node()))
                server.wait_for_builds()
            error = difference(node)
            for _ in range(SETTLING if name == OURS else 0):
                if (run := submit(nodes(node)).run)["speed"] and not run["timed_calls"]:
                    break
        except RuntimeError as failure:
            print(f"  {name} failed: {str(failure).splitlines()[-1]}")
            continue
        print(f"  {name} differs from eager by {error:.0e}", flush=True)
        contenders[name] = functools.partial(measure, node)
    if case.has_floor and OURS in contenders:
        server.submit(nodes(waiting_node(), ("WriteFlatScripts", {})))
        contenders[FLOOR] = functools.partial(measure, ("RunFlatScripts", {}))
    return against_eager(contenders, rounds, inverse=figure == "seconds") if contenders else (math.nan, {})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; all but speed by default")
    parser.add_argument("--only", nargs="+", metavar="CASE", help="such as Flux or Q4_0")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=[OURS, "KJNodes static"])
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--full-size", action="store_true")
    add_device_arguments(parser)
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"{', '.join(sorted(unknown))}: the parts are {', '.join(PARTS)}")
    peers = [*kjnodes(comfyui_or_exit()), Path(__file__).with_name("floor_pack")]
    for part in options.parts or ("host", "memory", "gguf"):
        title, cases, figure, (unit, scale), rounds = PARTS[part]
        threads = {"OMP_NUM_THREADS": "1"} if part == "host" else {}  # or this thread would spin, waiting for others
        rows = {}
        with new_server(options, peers, dynamic_vram="Stock" not in options.contenders, **threads) as server:
            for name, case in cases(options):
                if not options.only or name.partition(",")[0] in options.only:
                    print(name, flush=True)
                    eager, cells = compare(server, case, figure, options.contenders, options.rounds or rounds)
                    rows[name] = {f"Eager, {unit}": f"{eager * scale:.3g}", **cells}
                    print(f"  {rows[name]}", flush=True)
        print_table(title, rows)


if __name__ == "__main__":
    main()
