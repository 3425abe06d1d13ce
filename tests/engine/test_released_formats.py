"""What users have stored opens in every later release. Never write `released/` again: only add to it.

Each folder is a store as a release left it after one job of `Kept`, and each zip is an export.
"""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support.buckets import answer, ids_in
from support.kept import Kept
from support.toys import NEVER_BUILD, Compiled

from shape_cache.environment import Ambient
from shape_cache.store import LocalStore

RELEASED = sorted(Path(__file__).with_name("released").iterdir())


@pytest.fixture(params=RELEASED, ids=lambda path: path.name)
def released(request, store):
    if request.param.is_dir():
        return shutil.copytree(request.param, store)
    assert answer(store, "import", request.param)["imported"] == 1
    return store


def test_it_is_listed_verified_and_pruned(released):
    (model,) = answer(released, "list")["models"]
    (bucket,) = answer(released, "show", model["model_hash"])["buckets"]
    assert (bucket["region"], bucket["covers"]) == ("KeptBlock", "any size, any batch")
    assert answer(released, "verify") == {"intact": 1, "damaged": [], "newer": []}
    assert (answer(released, "prune")["removed"], ids_in(released)) == ([], {bucket["id"]})
    assert (len(answer(released, "prune", "--max-size", "1 kB")["removed"]), ids_in(released)) == (1, set())


def test_it_serves_while_its_environment_matches(released):
    local = LocalStore(released)
    header, blobs, _ = local.load(*local.entries()[0][:2])
    here = Ambient.now(torch.device("cpu")).machine()
    if (header.key["torch"].partition("+")[0], header.key["Python"]) != (
        here["torch"].partition("+")[0],
        here["Python"],
    ):
        pytest.skip(f"it was built with torch {header.key['torch']} on Python {header.key['Python']}")
    assert here.keys() <= header.key.keys()
    if not here.items() <= header.key.items():  # having no kernel, it fits this machine too
        local.write(replace(header, key=header.key | here), blobs)
    job = Compiled(released, Kept(), **NEVER_BUILD)(3, 9)
    assert (job.builds, job.compiled, job.run["restored"]) == (0, True, 1)
