import shutil

import pytest
from support.toys import STATIC, Compiled


def _copied(source, store):
    shutil.copytree(source, store)
    return store


@pytest.fixture(scope="session")
def _built(tmp_path_factory):
    stores = {}

    def get(**settings):
        key = tuple(settings.items())
        if key not in stores:
            stores[key] = tmp_path_factory.mktemp("built")
            assert Compiled(stores[key], **settings)().builds == 1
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
