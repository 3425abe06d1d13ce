import os

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def _own_folders(tmp_path_factory):
    """No test sees the user's store or Inductor folder."""
    os.environ["SHAPE_CACHE_DIR"] = str(tmp_path_factory.mktemp("default-store"))
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("inductor"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
