"""What to expect of the installed torch."""

import inspect

import pytest
import torch._dynamo.decorators

_MARKING = inspect.signature(torch._dynamo.decorators.mark_unbacked).parameters
# Without them (torch 2.9 to 2.11) the batch is backed, so batch 1 and larger batches need a bucket each.
UNBACKED = {"hint_override", "shape_id", "min", "max"} <= set(_MARKING)
BACKED = int(not UNBACKED)  # the builds of a region at the first batch of the other kind
needs_unbacked = pytest.mark.skipif(not UNBACKED, reason="this torch has no unbacked batch")
needs_lines = pytest.mark.skipif(
    torch.__version__ < "2.14", reason="this torch may not tell at which line a trace fails"
)


def batch_like_1(batch):
    """For tests that are not about the batch: this one, if the bucket of batch 1 covers it."""
    return batch if UNBACKED else 1
