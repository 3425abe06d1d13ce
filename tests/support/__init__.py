"""Helpers for the tests and the benchmarks."""

from pathlib import Path

ROOT = Path(__file__).parents[2]


def relative_error(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return float((actual.double() - expected.double()).norm() / expected.double().norm())
