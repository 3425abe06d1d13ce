"""What users have stored opens in every later release. Never write `released/` again: only add to it.

Each folder is a store as a release left it after one job of `Kept`, and each zip is an export. The store of ComfyUI's
Wan, with managed layers and attention, has had two jobs and is pinned.
"""

import shutil
import warnings
from dataclasses import replace

import pytest
import torch
from support.buckets import RELEASED_WAN, answer, files_in, ids_in
from support.kept import Kept
from support.toys import NEVER_BUILD, Compiled

from shape_cache.buckets.header import install_of
from shape_cache.compiler.environment import Ambient
from shape_cache.store import Store
from shape_cache.util.digest import digest

RELEASED = sorted(set(RELEASED_WAN.parent.iterdir()) - {RELEASED_WAN})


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
    """Having no kernel, it is taken to fit this machine and a newer torch too, so that this test never lapses."""
    local = Store(released)
    header, blobs, _ = local.load(*local.entries()[0][:2])
    here = Ambient.now(torch.device("cpu")).machine() | {"thread count": str(torch.get_num_threads())}
    if torch.__version__ < header.key["torch"].partition("+")[0] or here["Python"] != header.key["Python"]:
        message = (
            f"RELEASED BUCKETS WERE NOT RUN: they need Python {header.key['Python']}, torch {header.key['torch']}."
        )
        warnings.warn(message, stacklevel=1)
        pytest.skip(message)
    assert here.keys() <= header.key.keys()
    if not here.items() <= header.key.items():
        local.write(replace(header, key=header.key | here), blobs)
    job = Compiled(released, Kept(), **NEVER_BUILD)(3, 9)
    assert (job.builds, job.compiled, job.run["restored"]) == (0, True, 1)


def test_a_comfyui_store_is_listed_verified_and_exported_with_its_pin_and_its_runs(store, tmp_path):
    shutil.copytree(RELEASED_WAN, store)
    (model,) = answer(store, "list")["models"]
    (bucket,) = answer(store, "show", model["model_hash"])["buckets"]
    assert (model["architecture"], bucket["pinned"], bucket["hits"]) == ("WanModel", True, 8)
    assert bucket["covers"] == "any size and frame count, any batch"
    assert answer(store, "verify") == {"intact": 1, "damaged": [], "newer": []}
    assert Store(store).read_runs(model["model_hash"], digest(install_of(bucket["key"]))) == 2
    answer(store, "export", "--output", tmp_path / "export.zip")
    assert answer(tmp_path / "other", "import", tmp_path / "export.zip")["imported"] == 1
    assert files_in(tmp_path / "other") == files_in(RELEASED_WAN)
