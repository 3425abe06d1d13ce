"""Times lookups, writes and listings in stores of 1,000 and of 10,000 buckets."""

import functools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import host  # noqa: F401 (puts the tests' helpers on the path)
from support.buckets import looked_up, made_up, stocked

from shape_cache.reporting.catalogue import Catalogue
from shape_cache.store import Store
from shape_cache.util.digest import digest

COUNTS = (1000, 10_000)
OF_AN_ENVIRONMENT = 10
LIKE_FLUX = {"steps": 120, "size": 1000}  # a real header; a listing does not read the rest


def milliseconds(work):
    times = []
    for _ in range(5):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return f"{statistics.median(times) * 1000:.0f}"


def measure(folder, count, models):
    """Each call has a new `Store`, as a new process has."""
    groups = [(digest(number % models), str(number)) for number in range(count // OF_AN_ENVIRONMENT)]
    headers = [stocked(folder, OF_AN_ENVIRONMENT, model, torch=version, **LIKE_FLUX)[0] for model, version in groups]
    Store(folder).tidy(headers)
    listing = [sys.executable, "-m", "shape_cache", "list", "--store", folder]
    work = {
        "A job's lookup": lambda: looked_up(Store(folder), headers[0]),
        "A write, with the check of the limit": lambda: Store(folder).write(*made_up(0, digest(0), torch="0")),
        "`shape-cache list`, from start to exit": functools.partial(subprocess.check_output, listing),
        "The panel's list": lambda: Catalogue(Store(folder), []).models(),
    }
    return {name: milliseconds(call) for name, call in work.items()}


def main():
    columns = {}
    for count, models in [*((count, count // 50) for count in COUNTS), *((count, 1) for count in COUNTS)]:
        with tempfile.TemporaryDirectory() as name:
            columns[f"{count:,} in {models} model{'s' * (models > 1)}"] = measure(Path(name), count, models)
    print(f"| Milliseconds | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for row in next(iter(columns.values())):
        print(f"| {row} | {' | '.join(column[row] for column in columns.values())} |")


if __name__ == "__main__":
    main()
