"""The Triton path from end to end."""

import pytest
import torch
from support.toys import Compiled, Toy, in_new_process, toy_inputs
from support.versions import batch_like_1

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-4), (torch.float16, 5e-3), (torch.bfloat16, 2e-2)])
def test_one_build_covers_all_sizes_and_batches(store, dtype, bound):
    toy = Compiled(store, Toy().to("cuda", dtype))
    shapes = ((1, 64), (batch_like_1(2), 100), (batch_like_1(3), 7))
    jobs = [toy.call(*toy_inputs(*shape, device="cuda", dtype=dtype), bound=bound) for shape in shapes]
    assert [(job.builds, job.compiled, job.reasons) for job in jobs] == [(1, True, ""), (0, True, ""), (0, True, "")]
    assert all(job.run["compiled_seconds"] > 0 for job in jobs[1:])  # from events in the stream


@pytest.mark.parametrize("mode", ["default", "max-autotune"])
def test_a_new_process_restores_with_no_compilation_and_no_tuning(store, tmp_path, mode):
    assert Compiled(store, Toy().cuda(), mode=mode).call(*toy_inputs(1, 4096, device="cuda")).builds == 1
    job = in_new_process(
        f"""
        import triton
        from torch._inductor.runtime.triton_heuristics import CachingAutotuner
        def listener(cache_hit, **event):
            assert cache_hit, "a kernel was compiled"
        triton.knobs.compilation.listener = listener
        CachingAutotuner.bench = None
        toy = Compiled({str(store)!r}, Toy().cuda(), mode={mode!r}, freeze_after_warmup=True)
        job = toy.call(*toy_inputs({batch_like_1(2)}, 1000, device="cuda"))
        """,
        tmp_path,
    )
    assert (job.builds, job.run["restored"], job.compiled) == (0, 1, True)
