"""Prints a row for each workflow of each network, and then the counts."""

import argparse
import sys

from support.hosts import find_comfyui
from support.probe_pack.networks import NETWORKS
from support.speed import speed_up

from .survey import set_up, survey


def main():
    parser = argparse.ArgumentParser(prog="dev.py census", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NETWORK", help="; ".join(NETWORKS))
    parser.add_argument("--inductor", action="store_true", help="build with Inductor, where the default only traces")
    parser.add_argument("--part", default="1/1", help="such as 1/2, for the first of two processes")
    options = parser.parse_args()
    speed_up()
    import logging
    import os

    if os.environ.get("DBG"):
        logging.basicConfig(stream=sys.stdout)
        logging.getLogger("shape_cache").setLevel(10)
    set_up(find_comfyui() or sys.exit("No ComfyUI was found. Set COMFYUI_PATH."), inductor=options.inductor)
    part, parts = map(int, options.part.split("/"))
    for name in (options.names or list(NETWORKS))[part - 1 :: parts]:
        try:
            for row in survey(name):
                print(
                    f"{row.network} | {row.workflow} | {row.verdict} {row.share:.0%} | {row.builds} builds | {row.error:.0e}",
                    flush=True,
                )
                print(*(f"    {reason}\n" for reason in row.reasons), sep="", end="", flush=True)
        except Exception:
            import traceback

            traceback.print_exc(file=sys.stdout)


main()
