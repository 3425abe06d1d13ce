"""`verify`: a bucket is compared with eager when it is first used."""

import logging

import pytest
import torch
from support.probe_pack.measuring import peak_bytes
from support.toys import WIDTH, Compiled, Overwrites, Toy, spoil, toy_inputs
from support.versions import UNBACKED

from shape_cache.compiler import Program

ATTEMPTS = 1 + UNBACKED  # an unbacked batch, then a backed one


@pytest.mark.parametrize(
    ("factor", "reason"), [(1.01, "differs from the uncompiled one by"), (float("nan"), "has NaN or infinite values")]
)
def test_a_backend_that_gives_wrong_values_has_its_bucket_retired_once(store, caplog, factor, reason):
    def miscompile(graph):
        for node in graph.nodes:
            if node.target is torch.ops.aten.tanh.default:
                with graph.inserting_before(node):
                    scaled = graph.call_function(torch.ops.aten.mul.Tensor, (node.args[0], factor))
                scaled.meta.update(node.meta)
                node.args = (scaled,)

    toy = Compiled(store, Toy(Overwrites))
    with torch._inductor.config.patch(post_grad_custom_post_pass=miscompile):
        jobs = [toy(), toy(), toy(tokens=9)]
    assert all(job.eager and reason in job.reasons for job in jobs)
    assert [(job.builds, job.traces) for job in jobs] == [(ATTEMPTS, ATTEMPTS), (0, 0), (0, 0)]
    assert not list(store.glob("*/*.safetensors"))
    warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert sum("Shape Cache retired a build of Overwrites" in line for line in warnings) == ATTEMPTS


def test_a_backend_that_raises_is_not_asked_again(store):
    def refuse(graph):
        raise ValueError("type fp8e4nv not supported in this architecture")

    toy = Compiled(store)
    with torch._inductor.config.patch(post_grad_custom_post_pass=refuse):
        jobs = [toy(), toy(), toy(tokens=9)]
    assert all(job.eager and "its build failed (ValueError: type fp8e4nv not" in job.reasons for job in jobs)
    assert [job.traces for job in jobs] == [ATTEMPTS, 0, 0]


def test_a_restored_bucket_is_verified_unless_verify_is_off(warm_store, monkeypatch):
    spoil(monkeypatch, lambda results: [result * 1.01 for result in results])
    assert Compiled(warm_store, verify=False).call(*toy_inputs(), bound=0.1).compiled
    frozen = Compiled(warm_store, freeze_after_warmup=True, warmup_runs=0)
    first, second = frozen(), frozen()
    assert (first.eager, first.run["restored"], second.eager, second.run["restored"]) == (True, 1, True, 0)
    assert "retired, because its result differs from the uncompiled one by 1.0e-02" in first.reasons


def test_only_the_first_use_is_compared(warm_store, monkeypatch):
    runs = []
    spoil(monkeypatch, lambda results: runs.append(1) or results)
    toy = Compiled(warm_store)
    assert [(toy().compiled, len(runs)), (toy(tokens=9).compiled, len(runs))] == [(True, 3), (True, 5)]


@pytest.mark.parametrize(("dtype", "bound"), [(torch.bfloat16, 2e-2), (torch.float16, 2e-3)])
def test_in_16_bits_rounding_passes_and_an_error_that_the_residual_would_hide_does_not(
    store, monkeypatch, dtype, bound
):
    inputs = toy_inputs(tokens=64, dtype=dtype)
    job = Compiled(store, Toy().to(dtype)).call(*inputs, bound=bound)
    assert (job.compiled, job.reasons) == (True, "")

    # The block's whole effect is lost. That is about a tenth of the result, which bfloat16's tolerance would allow.
    monkeypatch.setattr(Program, "__call__", lambda *_: [inputs[0].clone()])
    assert "retired" in Compiled(store, Toy().to(dtype), freeze_after_warmup=True).call(*inputs, bound=bound).reasons


def test_nan_that_eager_gives_too_is_no_mismatch(warm_store):
    toy, (x, context) = Compiled(warm_store), toy_inputs()
    x[0, 0] = float("nan")
    with torch.no_grad():
        assert toy.model(x, context).isnan().any(-1).tolist() == [[True] + [False] * 5]
    assert toy.handle.report()["runs"][-1]["compiled_calls"] == 2


def test_no_memory_for_the_check_leaves_the_bucket_in_use_and_unverified(warm_store, monkeypatch):
    failures = [torch.OutOfMemoryError()]

    def fail_once(results):
        if failures:
            raise failures.pop()
        return results

    def verified():
        return toy.handle.report()["models"][0]["buckets"][0]["verified"]

    spoil(monkeypatch, fail_once)
    toy = Compiled(warm_store)
    first = toy()
    assert (first.compiled, verified()) == (True, False)
    assert "ran unverified: there was no memory for the comparison" in first.reasons
    assert (toy().compiled, verified()) == (True, True)


def test_the_check_takes_no_more_of_the_devices_memory_than_an_eager_call(warm_store):
    x, context = torch.randn(1, 2**19, WIDTH), torch.randn(1, 4, WIDTH)
    toy = Compiled(warm_store)
    toy()
    (region,) = toy.regions()
    region.buckets[0].verified.clear()
    eager, checked = (peak_bytes(lambda model=model: model.stack[0](x, context)) for model in (toy.eager, toy.model))
    assert region.buckets[0].verified
    assert eager >= 3 * x.nbytes
    assert checked <= eager
