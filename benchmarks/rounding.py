"""Times a 16-bit Flux that rounds where eager does, as every build does, against one that rounds once in a kernel."""

import argparse
import copy
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from figures import add_device_arguments, median_and_spread
from pipeline import WIDE

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.pipelines import flux_transformer

import shape_cache
from shape_cache.compiler.codegen import inductor


def seconds(model, inputs):
    start = time.perf_counter()
    model(**inputs).sample.cpu()  # the copy waits for a GPU
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--full-size", action="store_true")
    add_device_arguments(parser)
    parser.set_defaults(dtype="bfloat16")
    options = parser.parse_args()
    place = {"device": options.device, "dtype": getattr(torch, options.dtype)}
    rounding = flux_transformer({} if options.full_size else WIDE, **place)
    once = copy.deepcopy(rounding, {id(weight): weight for weight in rounding.parameters()})
    (image, text), config = (4096, 512) if options.full_size else (64, 16), rounding.config
    shapes = {"hidden_states": (1, image, 64), "encoder_hidden_states": (1, text, config.joint_attention_dim)}
    shapes |= {"pooled_projections": (1, config.pooled_projection_dim), "timestep": (1,)}
    shapes |= {"img_ids": (image, 3), "txt_ids": (text, 3)}
    inputs = {name: torch.rand(shape, **place) for name, shape in shapes.items()}
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        # With on_miss at "error", a call waits for its builds, and none runs eagerly in order to be timed.
        handles = [
            shape_cache.compile(model, Path(folder, str(id(model))), on_miss="error") for model in (rounding, once)
        ]
        seconds(rounding, inputs)
        with mock.patch.object(inductor, "_16_BITS", ()):
            seconds(once, inputs)
        ratios = []
        for number in range(options.rounds):
            taken = {model: seconds(model, inputs) for model in (rounding, once)[:: (-1) ** number]}
            ratios.append(taken[rounding] / taken[once])
    if any(run["eager_calls"] for handle in handles for run in handle.report()["runs"]):
        raise SystemExit("A block ran uncompiled.")
    print("A step that rounds where eager does takes {:.3f} ± {:.3f} times as long.".format(*median_and_spread(ratios)))


if __name__ == "__main__":
    main()
