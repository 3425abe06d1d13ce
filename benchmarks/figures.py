"""Collects a benchmark's figures, and gives them as a table and a chart."""

import contextlib
import math
import random
import statistics
import threading
from collections import defaultdict

import psutil

GGUF_TYPES = ("Q4_0", "Q4_K", "Q5_K", "Q6_K", "Q8_0")


class Figures:
    def __init__(self):
        self._values = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))  # by model, contender and figure

    def add(self, model, contender, figures):
        print(
            f"  {model}, {contender}: " + ", ".join(f"{name} {value:.3g}" for name, value in figures.items()),
            flush=True,
        )
        for name, value in figures.items():
            self._values[model][contender][name].append(value)

    def table(self, model):
        """Medians, with the least and the most."""
        rows = self._values[model]
        names = dict.fromkeys(name for figures in rows.values() for name in figures)
        lines = [f"| {model} | {' | '.join(rows)} |", "|---" * (len(rows) + 1) + "|"]
        lines += [f"| {name} | {' | '.join(_cell(row.get(name)) for row in rows.values())} |" for name in names]
        return "\n".join(lines)

    def draw(self, path, names):
        from matplotlib.figure import Figure

        chart = Figure(figsize=(3.6 * len(names) + 1, 1.9 * len(self._values)), layout="constrained")
        grid = chart.subplots(len(self._values), len(names), squeeze=False, sharey="row")
        for (model, rows), panes in zip(self._values.items(), grid, strict=True):
            for name, pane in zip(names, panes, strict=True):
                for place, (contender, figures) in enumerate(rows.items()):
                    if values := figures.get(name):
                        middle, colour = statistics.median(values), "#1fa67a" if "Shape" in contender else "#8a8f98"
                        pane.barh(place, middle, color=colour, xerr=[[middle - min(values)], [max(values) - middle]])
                        pane.annotate(f"  {middle:.3g}", (max(*values, 0), place), va="center")
                pane.set(title=f"{model}: {name}", yticks=range(len(rows)), yticklabels=list(rows), xmargin=0.2)
                pane.set_ylim(len(rows) - 0.5, -0.5)
                pane.spines[["top", "right"]].set_visible(False)
        chart.savefig(path, dpi=90)


def _cell(values):
    if not values:
        return ""
    middle, least, most = (f"{value:.3g}" for value in (statistics.median(values), min(values), max(values)))
    return middle if least == most else f"{middle} ({least} to {most})"


@contextlib.contextmanager
def peak_memory(pid):
    """Gives a dict that then has the most gigabytes resident in the process, and with its workers and compilers."""
    root, done, peak = psutil.Process(pid), threading.Event(), {"own": 0.0, "all": 0.0}

    def watch():
        while not done.wait(0.5):
            with contextlib.suppress(psutil.Error):
                sizes = [process.memory_info().rss / 1e9 for process in (root, *root.children(recursive=True))]
                peak.update(own=max(peak["own"], sizes[0]), all=max(peak["all"], sum(sizes)))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peak
    finally:
        done.set()


def median_and_spread(values):
    """The median, and half the width of its 95% interval by the bootstrap."""
    draw = random.Random(0).choices
    medians = sorted(statistics.median(draw(values, k=len(values))) for _ in range(1000))
    return statistics.median(values), (medians[974] - medians[25]) / 2


def against_eager(contenders, rounds, inverse=False):
    """Eager's figure, and by name each contender's over it.

    A contender is a function that runs a job, and gives its steps' figures and those of the eager step just before
    each. A shared machine's speed changes within seconds, so only such neighbours can be compared.
    """
    ratios, eager = {name: [] for name in contenders}, []
    for round in range(rounds):
        for name, measure in in_turn(contenders.items(), round):
            own, beside = measure()
            pairs = zip(own, beside, strict=True)
            ratios[name].append(statistics.median(other / one if inverse else one / other for one, other in pairs))
            eager += beside
    form = "{:.2f} ± {:.2f}" if rounds > 1 else "{:.3f}"
    return statistics.median(eager), {name: form.format(*median_and_spread(own)) for name, own in ratios.items()}


def print_table(title, rows):
    """Each row is a dict of cells."""
    names = list(dict.fromkeys(name for cells in rows.values() for name in cells))
    print(f"\n| {title} | {' | '.join(names)} |", "|---" * (len(names) + 1) + "|", sep="\n")
    for row, cells in rows.items():
        print(f"| {row} | {' | '.join(cells.get(name, '') for name in names)} |", flush=True)


def in_turn(items, round):
    """Another goes first in each round."""
    items = list(items)
    return items[round % len(items) :] + items[: round % len(items)]


def add_device_arguments(parser):
    parser.add_argument("--device", default="cpu", help="such as cuda or cuda:1")
    parser.add_argument("--dtype", default="float32", choices=("float32", "float16", "bfloat16"))


def error_bound(options):
    """The tests' own in float32. In 16 bits the error grows with the model and the steps, and has none."""
    return 1e-4 if options.dtype == "float32" else math.inf


def add_common_arguments(parser):
    parser.add_argument("--repeats", type=int, default=3, choices=range(1, 21), metavar="1..20")
    parser.add_argument("--pairs", type=int, default=30, help="of an eager and a compiled job, for the steady speed")
    add_device_arguments(parser)
    parser.add_argument("--full-size", action="store_true", help="the real widths and depths, with random weights")
    parser.add_argument("--chart", default="benchmark.png", metavar="FILE")
