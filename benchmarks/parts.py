"""Measures, through a real ComfyUI, what compiling a VAE or a ControlNet costs and gains."""

import argparse
import functools
import statistics

from figures import add_device_arguments, error_bound
from host import new_server
from support.workflows import (
    COMPILE_CONTROLNET,
    COMPILE_VAE,
    bypassed,
    small,
    submit_checked,
    vae_workflow,
    waiting_node,
    with_controlnets,
    workflow,
)

WAYS = ("compiled", "eager", "timed")


def vae(kind, **options):
    return lambda: vae_workflow(kind, waiting_node(COMPILE_VAE), **options)


def controlnet(family):
    nodes = workflow(small(family), size=(384, 384), steps=4)
    return with_controlnets(nodes, family, [waiting_node(COMPILE_CONTROLNET)])


image, video = functools.partial(vae, "image", width=128), functools.partial(vae, "video", width=96, frames=3)
CASES = {
    "Image VAE, decode 256x256": image(size=(256, 256)),
    "Image VAE, encode 256x256": image(size=(256, 256), encode=True),
    "Image VAE, decode 128x128 in tiles of 64": image(size=(128, 128), tiled=True),
    "Wan VAE, decode 128x128x9": video(size=(128, 128)),
    "Wan VAE, encode 128x128x9": video(size=(128, 128), encode=True),
    "SD1.5 ControlNet, whole job": functools.partial(controlnet, "SD1.5"),
    "Flux ControlNet, whole job": functools.partial(controlnet, "Flux"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5, choices=range(1, 51), metavar="1..50")
    parser.add_argument("--settling", type=int, default=6, help="jobs before those, in which buckets are timed")
    parser.add_argument("--only", choices=("VAE", "ControlNet"))
    add_device_arguments(parser)
    arguments = parser.parse_args()
    cases = {name: nodes for name, nodes in CASES.items() if (arguments.only or "") in name}
    print("| | Builds | Wait, s | Calls compiled | Eager, s | Speed against eager | Largest error |")
    print("|---|---|---|---|---|---|---|")
    with new_server(arguments) as server:
        for name, nodes in cases.items():
            server.submit(bypassed(nodes()))  # loads the models
            first = submit_checked(server, nodes(), error_bound(arguments))
            for _ in range(arguments.settling):
                server.submit(nodes())
            steady = [submit_checked(server, nodes(), error_bound(arguments)) for _ in range(arguments.repeats)]
            share = steady[-1].run["compiled_calls"] / sum(steady[-1].run[f"{way}_calls"] for way in WAYS)
            speeds = [job.bypassed.seconds / job.seconds for job in steady]
            print(
                f"| {name} | {first.builds} | {first.run['wait_seconds']:.0f} | {share:.0%} "
                f"| {statistics.median(job.bypassed.seconds for job in steady):.2f} "
                f"| {statistics.median(speeds):.2f}x ({min(speeds):.2f} to {max(speeds):.2f}) "
                f"| {max(job.difference for job in (first, *steady)):.0e} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
