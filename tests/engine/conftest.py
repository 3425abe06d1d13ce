import shutil

import pytest
from support.toys import STATIC, Block, Compiled, Overwrites, Toy


def _copied(source, store):
    shutil.copytree(source, store)
    return store


@pytest.fixture(scope="session")
def _built(tmp_path_factory):
    stores = {}

    def get(block=Block, **settings):
        key = block, *settings.items()
        if key not in stores:
            stores[key] = tmp_path_factory.mktemp("built")
            assert Compiled(stores[key], Toy(block), **settings)().builds == 1
        return stores[key]

    return get


@pytest.fixture
def warm_store(_built, store):
    """The toy's one bucket under the default policy, after one run."""
    return _copied(_built(), store)


@pytest.fixture
def static_store(_built, store):
    """The toy's one bucket for batch 1 and 6 tokens, with `dynamic` and `unbacked` off, after one run."""
    return _copied(_built(**STATIC), store)


@pytest.fixture
def overwriting_store(_built, store):
    """As `warm_store`, for the toy whose blocks overwrite their input."""
    return _copied(_built(Overwrites), store)
