"""A bucket is timed against eager inside real jobs. The clock here is the tests' own, so nothing depends on speed."""

import itertools
import logging
import sys
import time
import types

import pytest
import torch
from support import relative_error
from support.toys import Block, Compiled, Overwrites, Toy, spoil, toy_inputs
from torch import nn

from shape_cache.blocks.host import Host
from shape_cache.hosts.handle import Handle
from shape_cache.reporting import meter
from shape_cache.reporting.meter import CallKind
from shape_cache.runtime import dispatch, lanes
from shape_cache.runtime.routing import Part
from shape_cache.settings import Settings
from shape_cache.store import open_store
from shape_cache.timing import pacing, stopwatch
from shape_cache.timing.pacing import MOST_PAIRS, PAIRS, PAIRS_IF_SLOWER


@pytest.fixture
def costs(monkeypatch):
    """The seconds that a block's call takes each way, or a function that gives them."""
    costs, original = types.SimpleNamespace(compiled=1.0, eager=2.0, now=0.0), dispatch.paced

    def spend(cost):
        costs.now += cost() if callable(cost) else cost

    def paced(*given):
        return original(*given[:-1], lambda: (given[-1](), spend(costs.eager))[0])

    monkeypatch.setenv("SHAPE_CACHE_MEASURE", "true")
    monkeypatch.setattr(stopwatch, "time", types.SimpleNamespace(perf_counter=lambda: costs.now))
    monkeypatch.setattr(dispatch, "paced", paced)
    spoil(monkeypatch, lambda results: spend(costs.compiled) or results)
    return costs


def job(toy, steps=12, **sizes):
    with toy.handle.run():
        for _ in range(steps):
            toy(**sizes)
    return toy.handle.report()["runs"][-1]


def calls(run):
    return run["compiled_calls"], run["timed_calls"], run["eager_calls"]


def test_a_few_calls_of_one_job_are_timed_and_later_jobs_and_processes_say_what_they_gained(warm_store, costs, caplog):
    caplog.set_level(logging.INFO)
    toy = Compiled(warm_store, verify=False)
    assert calls(job(toy)) == (24 - PAIRS, PAIRS, 0)
    for run in (job(toy), job(Compiled(warm_store, verify=False), tokens=7, steps=1)):
        assert (run["timed_calls"], run["eager_calls"], run["speed"] >= 2) == (0, 0, True)
    assert toy.handle.report()["runs"][-1]["summary"] == "compiled, with no build; about 2.0x as fast as uncompiled"
    assert "It ran about 2.0x as fast as uncompiled." in caplog.text
    assert job(toy, tokens=60)["timed_calls"] == PAIRS  # a size of another order


def gains_of(toy):
    (model,) = toy.handle._engine.catalogue([torch.device("cpu")]).models()
    return model["speed_words"], model["saved_words"]


def test_a_few_short_jobs_tell_the_gain_and_it_outlasts_a_restart(warm_store, costs, monkeypatch):
    monkeypatch.setattr(meter, "time", stopwatch.time)  # so that no restore counts as a wait
    (notes,) = warm_store.glob("*/model.json")
    notes.unlink()  # which has the real time that its build was waited for
    costs.compiled, costs.eager = itertools.cycle([10.0, 14.0, 11.0]).__next__, 20.0
    toy = Compiled(warm_store, verify=False)
    assert gains_of(toy) == ("Its speed is measured during the first compiled jobs.", None)
    runs = [job(toy, steps=2) for _ in range(4)]
    assert [run["gain"] is not None for run in runs] == [False, True, True, True]
    assert (runs[-1]["gain"], runs[-1]["speed_range"]) == ("1.5x to 1.8x as fast as uncompiled", [1.49, 1.82])
    words = "Last measured: 1.5x to 1.8x as fast as uncompiled.", "Time saved so far: about 1 min."  # 72 s, of 48 to 80
    assert [gains_of(toy), gains_of(Compiled(warm_store))] == [words] * 2


def test_a_region_that_is_slower_compiled_runs_eagerly_for_a_week_unless_the_job_may_not(
    warm_store, costs, monkeypatch
):
    costs.compiled = 2.5
    first = job(Compiled(warm_store))
    assert calls(first) == (2 + PAIRS_IF_SLOWER, PAIRS_IF_SLOWER, 22 - 2 * PAIRS_IF_SLOWER)
    again = job(Compiled(warm_store))
    assert (calls(again), [miss["calls"] for miss in again["misses"]]) == ((1, 0, 23), [23])
    assert again["reasons"][-1] == (
        "Block ran uncompiled: it is faster that way on this machine "
        "(compiled, it was about 1.2x slower than uncompiled)."
    )
    assert calls(job(Compiled(warm_store, on_miss="error"))) == (24, 0, 0)
    later = time.time() + 8 * 24 * 3600
    monkeypatch.setattr(pacing, "time", types.SimpleNamespace(time=lambda: later))
    costs.compiled = 1.0
    assert calls(job(Compiled(warm_store))) == (24 - PAIRS, PAIRS, 0)


def test_a_block_that_has_lost_its_timing_costs_a_few_python_calls(warm_store, costs):
    def python_calls(model):
        counted, inputs = itertools.count(), toy_inputs()
        sys.setprofile(lambda frame, event, _: event == "call" and next(counted))
        try:
            model(*inputs)
        finally:
            sys.setprofile(None)
        return next(counted)

    costs.compiled, extra = 2.5, []
    for depth in (2, 12):
        model = Toy()
        model.stack.extend(Block() for _ in range(depth - 2))
        toy = Compiled(warm_store, model)
        with toy.handle.run(), torch.no_grad():
            for _ in range(12):
                toy()
            extra.append(python_calls(toy.model) - python_calls(toy.eager))
        assert "it is faster that way" in toy.handle.report()["runs"][-1]["summary"]
    assert (extra[1] - extra[0]) / 10 <= 12


class InTwoPieces(Block):
    def forward(self, x, context):
        x = x + self.mix(x, context)
        torch._dynamo.graph_break()
        return x + self.mix(x, context)


@pytest.mark.graph_backend
@pytest.mark.parametrize(("each", "stays"), [(0.9, True), (1.2, False)])
def test_a_blocks_pieces_are_timed_together_against_the_whole_block(store, costs, each, stays):
    toy, costs.compiled = Compiled(store, Toy(InTwoPieces), verify=False), each
    job(toy)
    run = job(toy)
    assert (calls(run), "faster that way" in " ".join(run["reasons"])) == (
        (24, 0, 0) if stays else (2, 0, 22),
        not stays,
    )


@pytest.mark.parametrize(
    ("compiled", "pairs", "stays"),
    [
        ([3.0] * 7 + [1.0] * 99, 19, True),  # busy at first
        ([1.0] * 3 + [2.5] * 99, 15, False),  # lucky at first
        ([2.5, 2.5, 1.9, 2.5, 1.9] * 20, MOST_PAIRS, False),
        ([1.5, 2.5] * 50, MOST_PAIRS, True),
    ],
)
def test_on_a_busy_machine_timing_goes_on_until_chance_does_not_decide(warm_store, costs, compiled, pairs, stays):
    costs.compiled = iter([1.0, 1.0, *compiled]).__next__  # the first step is not timed
    toy = Compiled(warm_store, verify=False)
    assert job(toy, steps=30)["timed_calls"] == pairs
    assert calls(job(toy)) == ((24, 0, 0) if stays else (0, 0, 24))


def test_a_size_is_timed_again_when_its_kind_of_weight_has_changed(warm_store, costs):
    toy = Compiled(warm_store, verify=False)
    assert job(toy)["timed_calls"] == PAIRS
    with toy.handle.run():
        (run,) = toy.handle._engine.job.runs.values()
        run.setbacks.not_unpacked.add("Q4_K")
        for _ in range(12):
            toy()
    assert (run.record.timed_calls, job(toy)["timed_calls"]) == (PAIRS, 0)


def test_what_is_set_up_once_in_a_job_is_not_timed(warm_store, costs, monkeypatch):
    def slow_watch(*given, watch=lanes.Watch):
        costs.now += 50
        return watch(*given)

    monkeypatch.setattr(lanes, "Watch", slow_watch)
    toy = Compiled(warm_store, verify=False)
    assert sum(job(toy, steps=2)["timed_calls"] for _ in range(6)) == PAIRS


def test_nothing_is_timed_with_measure_off(warm_store, costs, monkeypatch):
    monkeypatch.delenv("SHAPE_CACHE_MEASURE")
    (warm_store / "shape-cache.conf").write_text("measure = false\n")
    run = job(Compiled(warm_store))
    assert (calls(run), run["speed"]) == ((24, 0, 0), None)


@pytest.mark.parametrize("timings", ["[]", '{"a": [1.0]}', '{"a": [0.0, 1.0, 0, true, NaN, 0.0, 0.0, 5]}'])
def test_damaged_timings_are_made_anew(warm_store, costs, timings):
    next(warm_store.glob("*/model.json")).write_text(f'{{"timings": {timings}}}')
    assert job(Compiled(warm_store))["timed_calls"] == PAIRS


def test_a_vaes_encoder_and_decoder_are_judged_apart_though_they_share_a_bucket(store, costs):
    class Encoder(Toy):
        pass

    class Decoder(Toy):
        pass

    vae = nn.Module()
    vae.encoder, vae.decoder = Encoder(), Decoder()
    handle = Handle([Part(vae.eval(), Host(), "vae")], open_store(store), Settings(background=False))
    with torch.no_grad():
        for half, costs.compiled in [(vae.encoder, 2.5), (vae.decoder, 1.0)] * 12:
            half(*toy_inputs())
    report = handle.report()
    assert len(report["models"][0]["buckets"]) == 1
    assert [calls(run) for run in report["runs"][-2:]] == [(0, 0, 2), (2, 0, 0)]


def test_a_timed_call_that_runs_out_of_memory_costs_no_job_and_no_wrong_result(overwriting_store, costs):
    def run_out():
        raise torch.OutOfMemoryError

    costs.eager = run_out  # when the block has overwritten its input
    toy = Compiled(overwriting_store, Toy(Overwrites))
    with toy.handle.run(), torch.no_grad():
        for _ in range(6):
            x, context = toy_inputs()
            assert relative_error(toy.model(x.clone(), context), toy.eager(x, context)) < 1e-4
    run = toy.handle.report()["runs"][-1]
    assert (run["timed_calls"], run["state"]) == (1, "finished")
    assert "ran out of memory uncompiled" in run["reasons"][-1]


class Device:
    """Stands for `torch.cuda`, with a stream that the host is ahead of until it waits."""

    def __init__(self):
        self.now, self.done, self.waits, self.used = 0.0, -1.0, 0, 0
        device = self

        class Event:
            def __init__(self, enable_timing):
                self.at = device.now

            def record(self, stream):
                pass

            def query(self):
                return self.at <= device.done

            def synchronize(self):
                device.waits += not self.query()
                device.done = max(device.done, self.at)

            def elapsed_time(self, end):
                return 1000 * (end.at - self.at)

        self.Event, self.current_stream = Event, lambda _: None
        self.mem_get_info = lambda _: (10**10 - self.used, 10**10)


def test_on_a_gpu_timing_waits_for_nothing_and_the_run_has_its_peak_vram(warm_store, costs, monkeypatch):
    device, toy, gpu = Device(), Compiled(warm_store, verify=False), torch.device("xpu")
    monkeypatch.setattr(torch, "get_device_module", lambda _: device)
    costs.compiled, costs.eager = (lambda cost=cost: setattr(device, "now", device.now + cost) or 0 for cost in (1, 3))
    with toy.handle.run(), torch.no_grad():
        (run,) = toy.handle._engine.job.runs.values()
        for device.used in (1, 5, 2) * 4:
            with run.meter.model_call(CallKind(gpu, None)):
                toy.model(*toy_inputs())
        assert (run.record.timed_calls, device.waits) == (PAIRS, 0)
    assert (run.record.peak_vram_bytes, run.record.to_json()["speed"]) == (
        5,
        round(3 * 24 / (3 * PAIRS + 24 - PAIRS), 2),
    )
