"""Prints a row for each workflow of each network, with the reasons for any that falls short, and then the counts."""

import argparse
import functools
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor

from support.hosts import find_comfyui
from support.probe_pack.networks import NETWORKS
from support.speed import choose_kernels, speed_up

from .survey import set_up, survey

MOST_ERROR = 1e-4


def networks_of(comfyui):
    """The names of the classes that this ComfyUI can load as a diffusion model."""
    text = (comfyui / "comfy" / "model_base.py").read_text("utf-8")
    return set(re.findall(r"unet_model=(?:\w+\.)*([A-Z]\w+)", text))


def main():
    parser = argparse.ArgumentParser(prog="dev.py census", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NETWORK", help=f"or one of its workflows: {'; '.join(NETWORKS)}")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--inductor", action="store_true", help="build with Inductor, where the default only traces")
    options = parser.parse_args()
    known_as = {name: {name, *network.workflows} for name, network in NETWORKS.items()}
    chosen = [name for name, names in known_as.items() if not options.names or names.intersection(options.names)]
    if unknown := set(options.names).difference(*known_as.values()):
        parser.error(f"there is no network {min(unknown)}; --help lists them")
    comfyui = find_comfyui() or sys.exit("No ComfyUI was found. Set COMFYUI_PATH to an install.")
    speed_up()
    choose_kernels(vectorised=False)
    rows, start = [], functools.partial(set_up, comfyui, inductor=options.inductor)
    print("| Workflow | Compiled | Share | Builds | Error |\n|---|---|---|---|---|")
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn"), start) as processes:
        for found in processes.map(functools.partial(survey, wanted=options.names), chosen):
            for row in found:
                print(f"| {row.workflow} | {row.verdict} | {row.share:.0%} | {row.builds} | {row.error:.0e} |")
                print(*(f"    {reason}\n" for reason in row.reasons[:4] if not row.is_compiled), sep="", end="")
            sys.stdout.flush()
            rows += found
    known, tried = networks_of(comfyui), {row.network for row in rows}
    usual = {row.network: row for row in reversed(rows)}
    compiled = sum(row.is_compiled for row in usual.values())
    print(f"\nOf {len(known)} networks, {compiled} are compiled in their first workflow,")
    print(f"and {len(tried - {row.network for row in rows if not row.is_compiled})} in all of theirs.")
    if not options.names:
        print("Not in the census:", ", ".join(sorted(known - tried)))
    if wrong := [row.workflow for row in rows if not row.error < MOST_ERROR]:
        sys.exit(f"These do not give eager's result: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
