"""Measures what a frozen miss costs, what a favourite size gains, and what switching between buckets takes."""

import argparse
import tempfile
from pathlib import Path

from figures import add_device_arguments, error_bound, in_turn, median_and_spread
from host import comfyui_or_exit, flags
from support.comfy_server import Server, write_checkpoints
from support.workflows import submit_checked, waiting_node, workflow

STEADY = {"size": (512, 512), "steps": 2}


def speed(server, node, options):
    submit_checked(server, workflow("flux", node, **STEADY), error_bound(options))
    ratios = []
    for turn in range(options.pairs):
        chains = in_turn({"eager": [], "node": [node]}.items(), turn)
        seconds = {name: server.submit(workflow("flux", *chain, **STEADY)).seconds for name, chain in chains}
        ratios.append(seconds["eager"] / seconds["node"])
    return "{:.3f}x ± {:.3f}".format(*median_and_spread(ratios))


def warm(server, node, **lists):
    nodes = workflow("flux", node)
    del nodes["save"]
    nodes.add("warm", "ShapeCacheWarmUp", model=["model0", 0], positive=["positive", 0], **lists)
    server.submit(nodes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=100)
    add_device_arguments(parser)
    options, comfyui = parser.parse_args(), comfyui_or_exit()
    exact, sides = waiting_node(dynamic=False, freeze_after_warmup=True), range(128, 256, 32)
    with tempfile.TemporaryDirectory() as name:
        server = Server(comfyui, Path(name) / "server", write_checkpoints(comfyui, Path(name) / "models"))
        with server.running(flags(options)):
            warm(server, waiting_node(), sizes="256x256")
            print("Dynamic bucket, against eager:", speed(server, waiting_node(), options), flush=True)
            warm(server, waiting_node(), sizes="", favourites="512x512")
            print("Favourite, against eager:", speed(server, waiting_node(), options), flush=True)
            warm(server, exact, sizes=", ".join(f"{side}x128" for side in sides))
            print("Frozen miss, against eager:", speed(server, exact, options), flush=True)
        with server.running(flags(options)):
            for side in sides:  # so that what eager allocates is not put down to the buckets
                server.submit(workflow("flux", size=(side, 128)))
            for side in (*sides, *sides):
                run = server.submit(workflow("flux", exact, size=(side, 128))).run
                resident = server.request("/probe/memory")["resident bytes"] / 1e6
                print(f"{side}x128: {run['restored']} restored, waited {run['wait_seconds']:.3f} s, {resident:.0f} MB")


if __name__ == "__main__":
    main()
