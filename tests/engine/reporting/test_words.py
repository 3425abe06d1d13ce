"""Buckets, sizes and runs in a user's terms. Nothing here builds."""

import dataclasses

import pytest

from shape_cache.buckets.coverage import Coverage, Shapes
from shape_cache.buckets.extent import extent
from shape_cache.buckets.header import Header
from shape_cache.buckets.workload import Workload
from shape_cache.reporting.misses import MissRecord
from shape_cache.reporting.record import RunRecord
from shape_cache.settings import Settings
from shape_cache.timing.speeds import Speeds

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
        ({"state": "failed", "compiled_calls": 1}, "cancelled or failed"),
        ({}, "nothing was compiled"),
    ],
)
def test_the_summary_of_a_run(fields, words):
    assert RunRecord("", "", Settings(), **{"state": "finished", **fields}).summary() == words


def test_a_speed_needs_three_calls_each_way_under_one_setup():
    speeds = Speeds()
    for seconds in (9.0, 1.0, 1.0):
        speeds.add(SQUARE, "plain", "compiled", seconds)
        speeds.add(SQUARE, "with a LoRA", "eager", 5.0)
        speeds.add(Workload(64, 64), "plain", "eager", 5.0)
    for seconds in (30.0, 1.5):
        speeds.add(SQUARE, "plain", "eager", seconds)
    assert speeds.to_json() == []
    speeds.add(SQUARE, "plain", "eager", 1.5)
    for width in range(100):  # these must not push a comparison out
        speeds.add(Workload(width, 1), "plain", "compiled", 1.0)
    (found,) = speeds.to_json()
    assert (found["size"], found["speed"], found["eager"]) == ("512x512", 1.5, {"seconds": 1.5, "calls": 3})
