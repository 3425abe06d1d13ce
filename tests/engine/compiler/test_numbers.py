"""A number that scales or shifts a tensor costs no build, wherever it is kept."""

import pytest
import torch
from support.toys import NEVER_BUILD, STATIC, Block, Compiled, Toy, toy_inputs

from shape_cache.cache.region import SPARE_TRACES


class Tuned(Block):
    def forward(self, x, context, weight):
        mixed = self.mix(x, context)
        mixed *= self.gain
        return torch.lerp(x, (1 - weight) * x - mixed / weight, weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.vectorised
def test_each_value_gives_eagers_result_from_one_build(store, dtype):
    toy, jobs = Compiled(store, Toy(Tuned).to(dtype), **STATIC), []
    for value in (0.5, 0.3, 1.0, 0.3):
        for block in toy.both():
            block.gain = 1 if value == 1 else value
        jobs.append(toy.call(*toy_inputs(dtype=dtype), weight=value, bound=1e-3))
    assert [(job.compiled, job.builds, job.traces) for job in jobs] == [
        (True, 1, 1),
        *[(True, 0, n) for n in (1, 1, 0)],
    ]


def test_blocks_with_values_of_their_own_share_a_bucket_and_a_restart_knows_them(warm_store):
    jobs = []
    for _ in range(2):
        toy = Compiled(warm_store, **NEVER_BUILD)
        for block in toy.both()[::2]:
            block.gain = -2.0
        with toy.handle.run():
            jobs += [toy() for _ in range(3)]
    assert [(job.compiled, job.traces) for job in jobs] == [(True, 1), *[(True, 0)] * 5]


def test_a_value_for_each_job_never_ends_in_eager(warm_store, monkeypatch):
    monkeypatch.setattr("shape_cache.cache.region.SPARE_TRACES", spare := SPARE_TRACES // 8)
    toy = Compiled(warm_store, **NEVER_BUILD)
    for value in range(spare + 3):
        for block in toy.both():
            block.gain = value + 0.25
        with toy.handle.run():
            assert all(toy().compiled for _ in range(4))
