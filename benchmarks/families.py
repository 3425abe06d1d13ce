"""Measures, through a real ComfyUI, each family's builds, its compiled share, and its error against eager."""

import argparse
import math

from figures import add_device_arguments
from host import new_server
from support.probe_pack.families import FAMILIES
from support.workflows import family_jobs, submit_checked, waiting_node

NAMES = [*FAMILIES, "unknown"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_device_arguments(parser)
    parser.add_argument("--only", nargs="+", default=NAMES, choices=NAMES, metavar="FAMILY", help=", ".join(NAMES))
    arguments = parser.parse_args()
    print("| Family | Builds in the first job | Later jobs | Builds in them | Share compiled | Largest error |")
    print("|---|---|---|---|---|---|")
    with new_server(arguments) as server:
        for family in arguments.only:
            workflows = family_jobs(family, later=waiting_node, dtype=arguments.dtype)
            jobs = [submit_checked(server, nodes, math.inf) for nodes in workflows]
            share = min(job.run["compiled_share"] for job in jobs)
            builds = f"{jobs[0].builds} | {len(jobs) - 1} | {sum(job.builds for job in jobs[1:])}"
            error = max(job.difference for job in jobs)
            print(f"| {family} | {builds} | {share:.0%} | {error:.0e} |", flush=True)
            for reason in dict.fromkeys(reason for job in jobs for reason in job.run["reasons"]):
                print(f"    {reason}")


if __name__ == "__main__":
    main()
