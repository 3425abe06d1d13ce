"""The size limit, pins, and lookups in a large store."""

import os

import pytest
from support.buckets import MODEL, OTHER_MODEL, flip, ids_in, looked_up, made_up, of_a_later_format, path_of, stocked

from shape_cache.reporting import catalogue
from shape_cache.store import Store, bucket_file, open_store
from shape_cache.store.config import Config


def limited(folder, buckets):
    return Store(folder, Config(max_size=buckets * len(bucket_file.encode(*made_up(0)))))


def test_the_limit_is_10_gb_by_default(store):
    (old,) = stocked(store, 1)
    for size, kept in ((10**10 - 10**5, True), (10**10, False)):
        os.truncate(path_of(store, old), size)  # sparse
        open_store(store).write(*made_up(1))
        assert (old.id in ids_in(store)) == kept


def test_the_bucket_used_longest_ago_goes_whichever_model_has_it(store):
    first, second, third = stocked(store, 3)
    local = limited(store, 3)
    local.touch(first)
    new, blobs = made_up(3, OTHER_MODEL)
    local.write(new, blobs)
    assert ids_in(store) == {first.id, third.id, new.id}
    assert second not in looked_up(local, second).headers


def test_pinned_buckets_pinned_models_later_formats_and_the_new_bucket_stay_beyond_the_limit(store):
    pinned, loose = stocked(store, 2)
    (of_pinned_model,) = stocked(store, 1, OTHER_MODEL)
    later, local = of_a_later_format(store), limited(store, 1)
    local.pin(MODEL, pinned.id, pinned=True)
    local.pin(OTHER_MODEL, None, pinned=True)
    new, blobs = made_up(7)
    local.write(new, blobs)
    assert ids_in(store) == {pinned.id, of_pinned_model.id, later.stem, new.id}
    assert loose.id not in ids_in(store)


def test_a_bucket_that_cannot_be_deleted_gives_its_turn_to_the_next(store, monkeypatch):
    held, second, third = stocked(store, 3)
    unlink = Store._unlink

    def as_on_windows(self, path):
        if path.stem == held.id:
            raise PermissionError(13, "The file is being used by another process")
        return unlink(self, path)

    monkeypatch.setattr(Store, "_unlink", as_on_windows)
    limited(store, 3).write(*made_up(3))
    assert {held.id, second.id, third.id} & ids_in(store) == {held.id, third.id}


@pytest.fixture
def opened(monkeypatch):
    """The buckets whose headers have been read."""
    ids, read = [], bucket_file.read_header
    monkeypatch.setattr(bucket_file, "read_header", lambda file, model, id: ids.append(id) or read(file, model, id))
    return ids


@pytest.fixture
def crowded(store):
    """Three buckets, among 100 of the same model for other versions of torch."""
    for version in range(20):
        stocked(store, 5, size=10, torch=f"1.{version}")
    own = stocked(store, 3, torch="2.0")
    Store(store).tidy(own)
    return own


def test_a_lookup_opens_only_its_own_environments_buckets_and_knows_the_other_keys(store, crowded, opened):
    listing = looked_up(Store(store), crowded[0])
    assert sorted(opened) == sorted(header.id for header in listing.headers) == sorted(header.id for header in crowded)
    assert {key["torch"] for key in listing.other_keys} == {f"1.{version}" for version in range(20)}


@pytest.mark.parametrize("damage", [flip, os.remove, lambda path: path.write_text("[]"), lambda path: None])
def test_a_damaged_or_old_index_hides_nothing_and_is_made_again(store, crowded, opened, damage):
    damage(store / MODEL / "index.json")
    path_of(store, crowded[0]).unlink()
    own = stocked(store, 4, torch="2.0")
    path_of(store, own.pop(1)).unlink()
    for _ in range(2):
        opened.clear()
        assert {header.id for header in looked_up(Store(store), own[0]).headers} == {header.id for header in own}
    assert len(opened) == 3


def test_the_panel_describes_the_latest_buckets_and_counts_the_rest(store, opened, monkeypatch):
    monkeypatch.setattr(catalogue, "LISTED_BUCKETS", 2)
    headers, local = stocked(store, 5), Store(store)
    local.pin(MODEL, headers[4].id, pinned=True)
    (model,) = catalogue.Catalogue(local, []).models()
    pins = {bucket["id"]: bucket["pinned"] for bucket in model["policies"][0]["buckets"]}
    assert (pins, model["unlisted_buckets"], len(opened)) == ({headers[3].id: False, headers[4].id: True}, 3, 2)
    assert model["bytes"] == sum(path.stat().st_size for path in store.glob("*/*.safetensors"))
