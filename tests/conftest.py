import gc
import os
import shutil
import warnings

import pytest
import torch
from support.packing import registry_archive
from support.speed import choose_kernels, speed_up

pytest_plugins = ["support.comfy_fixtures"]

speed_up()


@pytest.fixture(scope="session", autouse=True)
def _own_folders(tmp_path_factory):
    """No test sees the user's store, remote or Inductor folder."""
    for name in [name for name in os.environ if name.startswith(("SHAPE_CACHE_", "AWS_"))]:
        del os.environ[name]
    os.environ["SHAPE_CACHE_MEASURE"] = "false"  # or a busy machine would decide which calls are compiled
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    os.environ["SHAPE_CACHE_DIR"] = str(tmp_path_factory.mktemp("default-store"))
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("inductor"))


@pytest.fixture(scope="session")
def archive(tmp_path_factory):
    """What `comfy node pack` makes of the working tree."""
    return registry_archive(tmp_path_factory.mktemp("packed"))


@pytest.fixture(scope="module")  # it keeps a core a tenth busy
def s3(tmp_path_factory):
    if not shutil.which("weed"):
        message = "NO SEAWEEDFS FOUND: the remote was NOT tested against S3. Put `weed` on the path."
        warnings.warn(message, stacklevel=1)
        pytest.skip(message)
    from support.s3 import running_s3  # not at the top: a GPU machine need not have s3fs

    with running_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share builds go to one worker. Slow ones go first, so that both workers end together."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group("server" if item.get_closest_marker("comfyui") else item.path.stem))
    items.sort(key=lambda item: item.path.parent.name not in ("nodes", "web", "tests", "diffusers", "webui"))
    items.sort(key=lambda item: item.get_closest_marker("xdist_group").args != ("server",))
    gc.collect()
    gc.freeze()  # all that has been imported, which each later collection would walk


def pytest_runtest_setup(item):
    choose_kernels(vectorised=any(map(item.get_closest_marker, ("vectorised", "webui"))))
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
