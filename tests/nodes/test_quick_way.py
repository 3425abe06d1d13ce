"""A warm block takes less Python and no more memory than eager, and still sees all that it skips."""

import pytest
from support import relative_error
from support.workflows import compile_node, lora, submit_checked, with_and_without, workflow

pytestmark = pytest.mark.comfyui
SMALL = {"size": (64, 64), "tokens": 16}
FROZEN = compile_node(freeze_after_warmup=True, warmup_runs=0)
CALLED_LIVE = [
    *("ComfyUI's layer class", "torch's layer class", "torch's layer function", "a layer's hook", "a layer's weight"),
    *("a layer's cast", "a norm's weight", "a weight's data", "a weight function", "a layer", "the attention function"),
]
IN_THE_GRAPH = [
    *("ComfyUI's norm class", "torch's norm class", "a weightless norm's class", "torch's norm function"),
    *("a norm's cast", "a norm's setting", "a part's hook", "the call of a layer", "a hook on all modules"),
    *("a part's class", "a block's class"),
]


@pytest.mark.parametrize("what", [*CALLED_LIVE, *IN_THE_GRAPH])
def test_what_is_replaced_or_hooked_in_the_middle_of_a_step_takes_effect(warm, what):
    nodes = workflow("flux", FROZEN, ("ReplacedInTheLastStep", {"what": what}), steps=3, **SMALL)  # two make a watch
    job = with_and_without(warm, nodes, effect=1e-3)
    assert (job.builds, job.compiled) == (0, what in CALLED_LIVE)
    assert job.run["compiled_calls"] >= 16  # all before it


@pytest.mark.parametrize("what", ["a layer's hook", "a weight's data", "a layer", "a norm's setting", "a part's class"])
def test_what_is_replaced_between_two_passes_takes_effect(warm, what):
    nodes = workflow("flux", FROZEN, ("ReplacedBeforeTheSecondPass", {"what": what}), hires=1.0, **SMALL)
    job = submit_checked(warm, nodes)
    nodes["hires"]["inputs"]["model"] = ["loader", 0]
    assert relative_error(job.latents["save"], warm.submit(nodes).latents["save"]) > 1e-3
    assert (job.builds, job.compiled) == (0, what in CALLED_LIVE)


def test_a_second_job_sets_no_watch_up_again(warm):
    calls = []
    for _ in range(2):
        assert warm.submit(workflow("wan-finetune", compile_node(), ("Counted", {}), **SMALL)).compiled
        calls.append(warm.request("/probe/measured")["calls"])
    assert calls[1] < calls[0] / 2


def test_an_int8_layer_keeps_its_activation(warm):
    job = submit_checked(warm, workflow("wan-int8", compile_node(), ("FoldedActivations", {}), **SMALL), 2e-2)
    assert (job.builds, job.compiled) == (0, True)


def test_a_backend_that_takes_containers_can_free_q_k_and_v(warm):
    job = warm.submit(workflow("wan", compile_node(), ("HandedOverAttention", {}), **SMALL))
    assert (job.error, job.compiled) == (None, True)


def both(server, model, chain, probe, figure, **job):
    """The figure without the node, and with it."""
    for node in ([], [compile_node()]):
        assert server.submit(workflow(model, *chain, *node, probe, **job)).error is None
        yield server.request("/probe/measured")[figure]


@pytest.mark.parametrize("model", ["flux", "wan"])
@pytest.mark.parametrize(("offloaded", "share"), [(False, 0.6), (True, 0.9)])
def test_a_step_makes_fewer_python_calls_than_eager(warm, model, offloaded, share):
    chain = [lora(model), *[("Offloaded", {"share": 0.5})] * offloaded]
    eager, compiled = both(warm, model, chain, ("Counted", {}), "calls", steps=4, **SMALL)  # the last sets nothing up
    assert compiled < share * eager


@pytest.mark.parametrize(("model", "share"), [("flux", 1.0), ("wan", 0.9)])  # one more copy of x is 0.96
def test_peak_memory_is_below_eagers_and_an_attention_override_adds_none(warm, model, share):
    measured = "Measured", {"memory": True}
    (eager, plain), (_, overridden) = (
        both(warm, model, chain, measured, "bytes", size=(512, 512), tokens=8)
        for chain in ([], [("PlainOverride", {})])
    )
    assert max(plain) <= share * max(eager)
    assert overridden[-1] <= plain[-1]
