"""The list of stored models, where it needs no server."""

import dataclasses

import pytest

from shape_cache.reporting.catalogue import Catalogue
from shape_cache.store import Store

pytestmark = pytest.mark.graph_backend


def test_a_bucket_for_another_torch_is_listed_as_unusable_and_does_not_count_as_warm(static_store):
    store = Store(static_store)
    (model,) = store.models()
    (header,) = store.list(model).headers
    store.write(dataclasses.replace(header, key={**header.key, "torch": "2.0.0", "dynamic": "on"}), {})
    (listed,) = Catalogue(store, [], [{"torch": header.key["torch"]}]).models()
    assert {
        entry["policy"]["dynamic"]: (entry["warm"], entry["buckets"][0]["unusable"]) for entry in listed["policies"]
    } == {
        False: (True, None),
        True: (False, f"It was built for another setup: torch changed from 2.0.0 to {header.key['torch']}."),
    }


def test_a_kind_of_block_that_has_lost_its_bucket_is_counted(static_store):
    store = Store(static_store)
    (model,) = store.models()
    notes = store.read_notes(model)
    assert notes.regions == {"blocks": 1}
    for regions, unbuilt in ((1, 0), (2, 1)):
        store.write_notes(model, dataclasses.replace(notes, regions={"blocks": regions}))
        (listed,) = Catalogue(store, []).models()
        assert [entry["unbuilt_regions"] for entry in listed["policies"]] == [unbuilt]


@pytest.mark.parametrize("name", ["..", "", "../0123456789abc"])
def test_the_store_itself_removes_nothing_under_a_name_that_is_no_digest(static_store, name):
    store = Store(static_store)
    (model,) = store.models()
    for remove in (lambda: store.remove_model(name), lambda: store.remove_bucket(model, name)):
        with pytest.raises(ValueError, match="16 lowercase hexadecimal digits"):
            remove()
    assert len(store.list(model).headers) == 1
