"""A block with another pack's code in it is compiled around that code, which runs live at any strength."""

import pytest
from support.versions import batch_like_1, needs_lines
from support.workflows import (
    compile_node,
    kjnode,
    small,
    submit_checked,
    swap_node,
    waiting_node,
    with_and_without,
    workflow,
)

pytestmark = pytest.mark.comfyui
FIRST = {"size": (64, 64), "tokens": 8}
OTHER = {"size": (96, 80), "tokens": 13, "batch": batch_like_1(2)}
WAN, UNET = small("Wan"), small("one-level UNet")


def check_around(server, model, weak, strong, named, effect=1e-3):
    """The first job builds the pieces. Another strength, size and batch then needs no build, and nor does no patch."""
    assert submit_checked(server, workflow(model, waiting_node(), **FIRST)).compiled
    first = with_and_without(server, workflow(model, weak, waiting_node(), **FIRST), effect=effect)
    later = with_and_without(server, workflow(model, compile_node(), strong, **OTHER), effect=effect)
    for job in (first, later):
        assert (job.compiled, job.run["in_pieces"], named in job.reasons) == (True, True, True), job.reasons
    removed = submit_checked(server, workflow(model, compile_node(), **FIRST))
    assert (later.builds, removed.builds, removed.compiled, removed.reasons) == (0, 0, True, "")
    assert later.run["summary"].endswith("; a part of its blocks runs uncompiled")


@pytest.mark.parametrize(
    ("name", "inputs", "setting", "values", "part"),
    [
        ("WanVideoNAG", {"nag_alpha": 0.5, "nag_tau": 2.5, "input_type": "batch"}, "nag_scale", (5, 11), "cross_attn"),
        ("WanVideoEnhanceAVideoKJ", {"frames": 2}, "weight", (2, 6), "self_attn"),
        ("WanChunkFeedForward", {"dim_threshold": 4}, "chunks", (2, 3), "ffn"),
    ],
)
def test_kjnodes_on_wan(server, kjnodes, name, inputs, setting, values, part):
    weak, strong = (kjnode(name, **inputs, **{setting: value}) for value in values)
    check_around(server, WAN, weak, strong, "in ComfyUI-KJNodes", effect=-1 if part == "ffn" else 1e-3)


def test_a_block_in_pieces_holds_no_activation_longer_than_eager(server):
    peaks, patch = [], ("ReplacedCrossAttention", {})
    assert server.submit(workflow(WAN, patch, waiting_node(), **FIRST)).compiled
    for node in ([], [compile_node()]):
        server.submit(workflow(WAN, patch, *node, ("Measured", {"memory": True}), size=(512, 512), tokens=8))
        peaks.append(max(server.request("/probe/measured")["bytes"]))
    assert peaks[1] < 1.01 * peaks[0]  # one more activation is 1.1


def test_where_a_blocks_code_is_replaced_its_parts_are_compiled(server):
    weak, strong = (("RewrittenBlocks", {"strength": strength}) for strength in (0.5, 2.0))
    check_around(server, WAN, weak, strong, "on forward from RewrittenBlocks.run")


SWAPS = {
    "a wrapped forward": ("ComfyUI-JITBlockSwap", "BlockSwap", {"blocks_to_swap": 1, "pin_memory": False}),
    "a list of its own": ("ComfyUI_UniBlockSwap", "UniBlockSwap", {"num_blocks": 1}),
    "weights that are gone": None,
}


@pytest.mark.parametrize("kind", SWAPS)
def test_under_block_swap_whole_blocks_run_from_the_usual_build(server, kind):
    node = swap_node(server, *SWAPS[kind][:2], **SWAPS[kind][2]) if SWAPS[kind] else ("SwappedBlocks", {})
    usual = submit_checked(server, workflow(WAN, waiting_node(), **FIRST))
    own = small("Wan", seed=100 + [*SWAPS].index(kind))  # these nodes change a model for good
    for chain, edit in (([node], FIRST), ([("RandomLora", {}), node], OTHER), ([], FIRST)):
        job = submit_checked(server, workflow(own, *chain, compile_node(), **edit))
        assert (job.builds, job.compiled, job.run["in_pieces"], job.reasons) == (0, True, False, "")
        assert job.run["compiled_calls"] == usual.run["compiled_calls"]


@pytest.mark.parametrize(
    ("node", "setting", "values", "named"),
    [
        ("TomePatchModel", "ratio", (0.3, 0.6), "attn1_patch from TomePatchModel"),
        ("ContextPatch", "strength", (0.5, 2.0), "attn2_patch from ContextPatch.run"),
        ("MiddlePatch", "strength", (0.5, 2.0), "middle_patch from MiddlePatch.run"),
    ],
)
def test_patches_that_a_unets_block_calls(server, node, setting, values, named):
    check_around(server, UNET, *((node, {setting: value}) for value in values), named)


def test_hypertile(server):
    inputs = {"swap_size": 2, "max_depth": 0, "scale_depth": False}
    for side in (32, 40):
        chain = waiting_node(), ("HyperTile", {"tile_size": side, **inputs})
        job = with_and_without(server, workflow(UNET, *chain, size=(160, 160)), effect=1e-3)
        assert (job.compiled, job.builds * (side == 40)) == (True, 0)


@needs_lines
@pytest.mark.parametrize(
    "change",
    ["a layer's weight is cast", "attention in a closure", "a checkpoint's own attention", "a norm's cast_weight"],
)
def test_what_later_versions_of_comfyui_do_stays_compiled(server, change):
    model = "LaterModel", {"family": "unknown", "change": change}
    first = submit_checked(server, workflow(model, waiting_node(), **FIRST))
    later = submit_checked(server, workflow(model, compile_node(), **OTHER))
    assert (first.compiled, later.compiled, later.builds) == (True, True, 0), later.reasons


def test_a_branch_on_size_costs_one_more_build(server):
    model = "LaterModel", {"family": "unknown", "change": "a branch on size"}
    edits = [
        {},
        {"size": (48, 64)},
        {"size": (48, 48), "batch": batch_like_1(2)},
        {"size": (128, 96)},
        OTHER | {"size": (128, 112)},
    ]
    jobs = [submit_checked(server, workflow(model, waiting_node(), **FIRST | edit)) for edit in edits]
    assert [(job.builds, job.compiled) for job in jobs] == [(builds, True) for builds in (1, 0, 0, 1, 0)]
