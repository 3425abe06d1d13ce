import shutil

import pytest
from support import graph_backend
from support.toys import STATIC, Block, Compiled, Overwrites, Toy

from shape_cache.compiler import Program
from shape_cache.compiler.codegen import inductor

_GRAPH_BUILD = graph_backend.builder(Program)


@pytest.fixture(autouse=True)
def _backend(request, monkeypatch):
    if request.node.get_closest_marker("graph_backend") and not request.node.get_closest_marker("inductor"):
        monkeypatch.setattr(inductor, "build", _GRAPH_BUILD)


@pytest.fixture(scope="session")
def _stores():
    return {}


@pytest.fixture
def _copy_of_built(_stores, _backend, tmp_path_factory, store):
    def copied(block=Block, **settings):
        key = inductor.build, block, *settings.items()
        if key not in _stores:
            _stores[key] = tmp_path_factory.mktemp("built")
            assert Compiled(_stores[key], Toy(block), **settings)().builds == 1
        return shutil.copytree(_stores[key], store)

    return copied


@pytest.fixture
def warm_store(_copy_of_built):
    """The toy's one bucket under the default policy, after one run."""
    return _copy_of_built()


@pytest.fixture
def static_store(_copy_of_built):
    """The toy's one bucket for batch 1 and 6 tokens, with `dynamic` and `unbacked` off, after one run."""
    return _copy_of_built(**STATIC)


@pytest.fixture
def overwriting_store(_copy_of_built):
    """As `warm_store`, for the toy whose blocks overwrite their input."""
    return _copy_of_built(Overwrites)
