"""GPU kernels index in 32 bits, and no call that is too large for that reaches them."""

import pytest
import torch

pytest.importorskip("triton")


@pytest.mark.skipif(torch.__version__ < "2.10", reason="this torch asks the driver, for which there is no stand-in")
def test_a_call_too_large_for_32_bits_gets_a_bucket_of_its_own(store, tmp_path):
    from support.absent_gpu import output_of

    limit = 2**31 // (2 * 4 * 1024)  # the tokens at which a batch of 2 has one element too many
    sizes = "2x4096", f"2x{limit - 1}", f"2x{limit}", f"3x{limit - 1}", "3x100"
    calls = output_of("triton_indexing", tmp_path, store, *sizes)
    assert [(call["built"], call["index_types"]) for call in calls] == [
        (1, ["i32", "i32"]),  # the build runs its kernel once
        (0, ["i32"]),
        (1, ["i64", "i64"]),
        (0, ["i64"]),
        (0, ["i32"]),
    ]
    assert "too large for its build's 32-bit indexing" in " ".join(calls[2]["reasons"])
    assert calls[0]["covers"].startswith("any size, ")
    assert calls[0]["covers"].endswith("up to 63 times the size that it was built for (32-bit indexing)")
    assert "32-bit" not in calls[2]["covers"]
