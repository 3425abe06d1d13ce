"""A program is spared a change of shape only where nothing can tell."""

import textwrap

import pytest
import torch

from shape_cache.compiler.loading import load
from shape_cache.compiler.programs.views import with_fewer_views
from shape_cache.compiler.rewrites import strided_view

VIEW = "strided_view(x, (batch, a + b, 4), (4 * a + 4 * b, 4, 1), 0)"
BACK = "strided_view(y, (batch, a + b, 3), (3 * (a + b), 3, 1), 0)"


@pytest.mark.parametrize(
    ("body", "dimensions"),
    [
        (f"y = rowwise_linear({VIEW}); return {BACK}", [2]),
        (f"h = {VIEW}; g = h; y = rowwise_linear(g); given = [x, y]; return given[1].reshape(batch, -1, 3)", [2]),
        (f"y = rowwise_linear({VIEW}); return y", [3]),
        (f"y = rowwise_linear({VIEW}); given = [y]; return torch.stack(given)", [3]),
        (f"h = {VIEW}; y = rowwise_linear(h); return {BACK} * h.sum(1)[:, None, :3]", [3]),
        (f"y = rowwise_linear(strided_view(x, (batch, a + b, 4), (4 * a + 4 * b + 4, 4, 1), 0)); return {BACK}", [3]),
        (f"y = rowwise_linear(strided_view(x, (batch, a + b, 4), (4, 4 * batch, 1), 0)); return {BACK}", [3]),
    ],
    ids=["viewed", "renamed and listed", "returned", "list handed on", "input read by shape", "gaps", "transposed"],
)
def test_only_a_contiguous_input_whose_shape_nobody_reads_is_folded(body, dimensions):
    source = "def call(x, batch, a, b):\n" + textwrap.indent(body, "    ")
    weight, x, results = torch.randn(3, 4), torch.randn(100), []
    for text in (source, with_fewer_views(source)):
        seen = []

        def linear(input, seen=seen):
            seen.append(input.ndim)
            return torch.nn.functional.linear(input, weight)

        scope = {"torch": torch, "strided_view": strided_view, "rowwise_linear": linear}
        results.append(load("folded", text, scope).call(x, 2, 3, 2))
    torch.testing.assert_close(*results)
    assert seen == dimensions


@pytest.mark.parametrize(
    ("view", "reader", "views"),
    [
        ("buffer, (3, 2), (1, 3), 0", "cpp_fused_0(seen)", 0),
        ("buffer, (2, 2), (2, 1), 2", "cpp_fused_0(seen)", 1),
        ("x, (3, 2), (1, 3), 0", "cpp_fused_0(seen)", 1),
        ("buffer, (3, 2), (1, 3), 0", "cpp_fused_0(seen), seen.reshape(-1).tolist()", 1),
    ],
    ids=["a kernel alone", "an offset", "an argument", "its values are read"],
)
def test_only_a_kernel_gets_a_buffer_in_the_place_of_its_view(view, reader, views):
    source = f"def call(x): buffer = empty_strided((2, 3), (3, 1)); seen = strided_view({view}); return {reader}"
    x = torch.arange(6.0)
    scope = {"empty_strided": x.as_strided, "strided_view": strided_view, "cpp_fused_0": torch.Tensor.data_ptr}
    spared = with_fewer_views(source)
    assert load("spared", spared, scope).call(x) == load("whole", source, scope).call(x)
    assert spared.count("strided_view") == views


@pytest.mark.parametrize(("result", "dimensions"), [("y.reshape(2, 5, 3)", 2), ("y", 3), ("y.reshape(-1), x", 3)])
def test_an_input_that_only_linear_layers_read_is_folded_in_the_place_of_its_check(result, dimensions):
    lines = "assert_size_stride(x, (2, n, 4), (4 * n, 4, 1))", "y = rowwise_linear(x)", f"return {result}"
    source = "\n    ".join(["def call(x, n):", *lines]).replace("(x", "(arg0_1").replace(" x", " arg0_1")
    x, weight, seen = torch.randn(2, 5, 4), torch.randn(4, 3), []
    scope = {"reinterpret_tensor": strided_view, "rowwise_linear": lambda x: seen.append(x.ndim) or x @ weight}
    expected = load("whole", source, scope | {"assert_size_stride": lambda *_: None}).call(x, 5)
    torch.testing.assert_close(load("spared", with_fewer_views(source), scope).call(x, 5), expected)
    assert seen == [3, dimensions]


def test_a_buffer_of_statistics_is_taken_over_only_after_its_last_reader():
    new = "empty_strided((n, 1), (1, 1))"
    lines = [f"a = {new}", "b = a", f"c = {new}", "cpp_fused_0(b, c)", f"d = {new}", "cpp_fused_0(d, c)"]
    lines += [f"e = {new}", "cpp_fused_0(e, d)", f"kept = {new}", "cpp_fused_0(kept)", "return kept"]
    made, seen = [], []
    scope = {"empty_strided": lambda *_: made.append(0) or len(made), "cpp_fused_0": lambda *given: seen.append(given)}
    assert load("spared", with_fewer_views("\n    ".join(["def call(n):", *lines])), scope).call(3) == 3
    assert seen == [(1, 2), (1, 2), (2, 1), (3,)]
