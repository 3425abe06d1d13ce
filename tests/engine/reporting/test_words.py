"""Buckets, sizes and runs in a user's terms. Nothing here builds."""

import dataclasses
from pathlib import Path

import pytest
import torch
from support import ROOT

from shape_cache.buckets.coverage import Coverage, Shapes
from shape_cache.buckets.extent import extent
from shape_cache.buckets.header import Header
from shape_cache.buckets.workload import Workload
from shape_cache.doctor.bug_report import bug_report
from shape_cache.reporting.advice import ADVICE
from shape_cache.reporting.misses import MissRecord
from shape_cache.reporting.record import RunRecord
from shape_cache.settings import Settings
from shape_cache.timing.forecast import Forecast
from shape_cache.timing.gains import Gain, Saving

SQUARE = Workload(512, 512, prompt_tokens=77)
TOKENS = {"img": [1, 1024, 64], "txt": [1, 77, 64], "pe": [1, 1024]}
ANY_BATCH = [[">=", "img:0", 1], ["<=", "img:0", 65536]]
ANY_SIZE = [[">=", "img:1", 2], [">=", "txt:1", 2], ["==", "img:1", "pe:1"]]


def header(shapes, conditions, built_for):
    sizes = {f"{leaf}:{index}": size for leaf, shape in shapes.items() for index, size in enumerate(shape)}
    coverage = Coverage(Shapes(dict.fromkeys(shapes, "a tensor"), {}, sizes), [], conditions)
    return Header({}, "Block", "", coverage, [], 1.0, built_for=built_for)


@pytest.mark.parametrize(
    ("shapes", "conditions", "built_for", "words"),
    [
        (TOKENS, [*ANY_BATCH, *ANY_SIZE], SQUARE, "any size, any batch"),
        (TOKENS, [["==", "img:0", 1], *ANY_SIZE], Workload(512, 512, 33), "any size and frame count, batch 1"),
        (TOKENS, [*ANY_BATCH, ["==", "pe:1", 1024], *ANY_SIZE], SQUARE, "512x512, any batch"),
        (TOKENS, [*ANY_BATCH, ["==", "img:1", 1024]], None, "1024 tokens, any batch"),
        (TOKENS, [*ANY_BATCH, ["==", "txt:1", 77]], SQUARE, "any size, any batch, prompts of 77 tokens"),
        (
            TOKENS,
            [*ANY_SIZE, ["<", ["*", "img:0", "img:1", 3072], 2**31]],
            SQUARE,
            "sizes with 2 to 699050 tokens (512x512 has 1024), batch 1 to 682",
        ),
        (
            TOKENS,
            [*ANY_BATCH, *ANY_SIZE, ["<=", ["*", "img:0", "img:1", 12288], 2**31 - 1]],
            SQUARE,
            "any size, any batch, up to 170 times the size that it was built for (32-bit indexing)",
        ),
        (
            TOKENS,
            [["==", "img:0", 1], *ANY_SIZE, ["<=", ["*", "img:1", 2**19], 2**31 - 1], ["<=", "img:1", 4095]],
            SQUARE,
            "any size, batch 1, up to 3.9 times the size that it was built for (32-bit indexing)",
        ),
        (
            TOKENS,
            [*ANY_BATCH, *ANY_SIZE, ["<=", ["*", "img:0", "img:1", 12288], 2**31 - 1], ["<=", "img:1", 4096]],
            SQUARE,
            "sizes with 2 to 4096 tokens (512x512 has 1024), any batch, "
            "up to 170 times the size that it was built for (32-bit indexing)",
        ),
        (
            {"img": [2, 1024, 64]},
            [["==", "img:0", 2], ["==", "img:1", 1024]],
            Workload(512, 512, guidance=True),
            "512x512, batch 2 (or 1 with guidance)",
        ),
        (
            {"img": [2, 77, 64], "txt": [2, 77, 64]},
            [[">=", "img:0", 2], ["==", "img:1", "txt:1"]],
            SQUARE,
            "any size, batch 2 or more, only where tokens = prompt tokens",
        ),
        (
            {"emb": [1, 8], "x": [1, 4, 64, 64]},
            [[">=", "x:2", 32], ["<=", "x:3", 128], [">=", "x:3", 2], ["==", ["%", "x:2", 2], 0]],
            SQUARE,
            "sizes with a height of 256 or more pixels and a width of 16 to 1024 pixels, any batch, "
            "except some odd sizes",
        ),
        ({"vec": [1, 8]}, [["==", "vec:0", 1]], SQUARE, "batch 1"),
    ],
)
def test_what_a_bucket_covers(shapes, conditions, built_for, words):
    assert extent(header(shapes, conditions, built_for))["covers"] == words


def test_ranges_have_no_end_where_the_bucket_has_none():
    ranges = extent(header(TOKENS, [*ANY_BATCH, *ANY_SIZE, ["<=", "txt:1", 512]], SQUARE))["ranges"]
    assert ranges == {"batch": [1, None], "tokens": [2, None], "prompt_tokens": [2, 512]}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({}, None),
        ({"width": 1216, "height": 832, "prompt_tokens": 5}, "1216x832"),
        ({"frames": 81}, "512x512, 81 frames"),
        ({"batch": 3}, "512x512, batch 3"),
        ({"guidance": True}, "512x512 with guidance"),
        ({"prompt_tokens": 154}, "512x512 with a prompt of 154 tokens"),
    ],
)
def test_a_job_is_named_by_what_sets_it_apart_from_the_warm_ones(change, words):
    assert dataclasses.replace(SQUARE, **change).unlike([Workload(64, 64, batch=2), SQUARE]) == words


def miss(outcome):
    return [MissRecord("Block", outcome, None, "in detail", "a cause")]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"compiled_calls": 4, "restored": 1}, "compiled, restored from disk"),
        ({"compiled_calls": 4, "built": 1, "restored": 1, "wait_seconds": 41.2}, "compiled, after 41 s of building"),
        ({"eager_calls": 4, "misses": miss("built") + miss("eager")}, "not compiled: a cause"),
        ({"compiled_calls": 999, "eager_calls": 1, "misses": miss("eager")}, "partly compiled (99%): a cause"),
        ({"state": "failed", "misses": miss("stopped")}, "stopped: a cause"),
        ({"state": "failed", "compiled_calls": 1}, "failed"),
        ({"state": "failed", "cancelled": True, "compiled_calls": 1}, "cancelled"),
        ({}, "nothing was compiled"),
    ],
)
def test_the_summary_of_a_run(fields, words):
    assert RunRecord("", "", Settings(), **{"state": "finished", **fields}).summary() == words


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        ((0.31, 0.27, 0.36), "about 1.3x as fast as uncompiled"),
        ((0.04, 0.03, 0.05), "about 1.04x as fast as uncompiled"),
        ((0.01, -0.03, 0.04), "about as fast as uncompiled"),
        ((0.3, 0.1, 0.62), "1.1x to 1.6x as fast as uncompiled"),
        ((-0.38, -0.6, 0.2), "not clearly faster than uncompiled (0.4x to 1.2x)"),
        ((-0.08, -0.12, -0.01), "about 1.1x slower than uncompiled"),
        ((0.06, -0.01, 0.13), "not clearly faster than uncompiled (1.0x to 1.1x)"),
        ((-0.38, -0.4, -0.36), "about 1.6x slower than uncompiled"),
        ((-0.38, -0.5, -0.2), "1.2x to 2.0x slower than uncompiled"),
    ],
)
def test_a_gain_is_no_finer_than_its_bounds(saved, words):
    assert str(Gain(1.0, Saving(*saved))) == words


@pytest.mark.parametrize(
    ("saved", "waited", "words"),
    [
        ((131, 120, 140), 2, "about 2 min"),
        ((0.4, 0.2, 0.5), 0.1, "under a second"),
        ((50, 22, 110), 0, "20 s to 2 min"),
        ((9000, 3000, 20000), 0, "45 min to 6 h"),
        ((3, 2, 4), 41, "none yet, after 41 s of waiting for builds"),
        ((1, -2, 4), 0.2, "too little to tell"),
    ],
)
def test_so_is_the_time_saved_and_waits_are_taken_off(saved, waited, words):
    assert Saving(*saved).words(waited) == words


@pytest.mark.parametrize(
    ("earlier", "seconds", "more", "words"),
    [
        ([], 0, 0, "5 s to 2 min left"),
        ([20.0, 30.0], 12, 0, "under 45 s left"),
        ([20.0, 30.0], 2, 3, "30 s to 5 min left"),
        ([20.0], 41, 0, "taking longer than expected"),
    ],
)
def test_the_time_that_a_build_has_left(earlier, seconds, more, words):
    assert Forecast.after(earlier).to_json(seconds, certain=more, possible=more)["time_left"] == words


def test_each_advice_answers_words_that_the_product_says():
    files = (path for part in ("shape_cache", "nodes") for path in (ROOT / part).rglob("*.py") if path.stem != "advice")
    source = "".join(path.read_text("utf-8") for path in files)
    assert [words for words in ADVICE if words not in source] == []


@pytest.mark.parametrize("home", [r"C:\Users\Ann Lee", "/home/ann", "/srv/ann"])
def test_a_bug_report_has_no_home_folder(home, monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: Path(home))
    reasons = [f"{home}/store is full", f"OSError: {home + '/x'!r}", f"{home.upper()}\\y", "D:/Users/Ann Lee/z ```"]
    run = RunRecord("", "Flux", Settings(dynamic=False), label=f"{home}/flux", reasons=reasons, eager_calls=3)
    report = bug_report("Shape Cache in a host", torch.device("cpu"), [run.to_json()], [])
    assert ("ann" in report.lower(), report.count("```"), "- ~/store is full" in report) == (False, 2, True)
    assert all(words in report for words in (f"torch {torch.__version__}", "dynamic False", "eager_calls 3"))
