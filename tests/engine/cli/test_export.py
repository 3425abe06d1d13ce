"""`export` and `import`."""

import json
import stat
import warnings
import zipfile

import pytest
from support.buckets import (
    MODEL,
    OTHER_MODEL,
    answer,
    command,
    files_in,
    flip,
    flipped,
    ids_in,
    made_up,
    of_a_later_format,
    path_of,
    stocked,
)

from shape_cache.buckets.header import install_of
from shape_cache.store import Store
from shape_cache.store.archive import MANIFEST
from shape_cache.store.notes import Notes
from shape_cache.util.digest import digest

RUNS = digest(install_of(made_up(0)[0].key))


@pytest.fixture
def exported(store, tmp_path):
    headers, local = stocked(store, 2), Store(store)
    local.write_notes(MODEL, Notes("Flux"))
    local.write_runs(MODEL, RUNS, 3)
    local.pin(MODEL, headers[0].id, pinned=True)
    assert answer(store, "export", "-o", tmp_path / "all.zip")["buckets"] == 2
    return tmp_path / "all.zip"


def extended(path, name, data=b"{}", mode=stat.S_IFREG):
    """The same export with one more file at its end."""
    with zipfile.ZipFile(path) as old:
        files = [(name, old.read(name)) for name in old.namelist() if name != MANIFEST]
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a duplicate
        for file in files:
            new.writestr(*file)
        member = zipfile.ZipInfo(name)
        member.external_attr = mode << 16
        new.writestr(member, data, zipfile.ZIP_DEFLATED)
        new.writestr(MANIFEST, json.dumps({"format": 1, "files": len(files) + 1}))


def test_an_import_gives_the_same_store_and_a_second_one_only_mends(store, exported, tmp_path):
    new = tmp_path / "new"
    assert answer(new, "import", exported)["imported"] == 2
    assert files_in(new) == files_in(store)
    flip(next(new.glob("*/*.safetensors")))
    Store(new).write_runs(MODEL, RUNS, 9)
    again = answer(new, "import", exported)
    assert (again["imported"], again["present"], answer(new, "verify")["intact"]) == (1, 1, 2)
    assert Store(new).read_runs(MODEL, RUNS) == 9


def test_an_export_takes_targets_leaves_out_damage_and_settings_and_replaces_no_file(store, exported, tmp_path):
    good, bad = stocked(store, 2, OTHER_MODEL)
    flip(path_of(store, bad))
    (store / "shape-cache.conf").write_text("max_size = 1 GB")
    before = exported.read_bytes()
    assert (
        command(store, "export", "-o", exported)[0]
        == command(store, "export", bad.id, "-o", exported, "--force")[0]
        == 2
    )
    assert exported.read_bytes() == before
    assert bad.id in answer(store, "export", OTHER_MODEL, "-o", exported, "--force", status=1)["skipped"][0]
    assert zipfile.ZipFile(exported).namelist() == [f"{OTHER_MODEL}/{good.id}.safetensors", MANIFEST]
    assert command(store, "export", "-o", exported / "inside")[0] == 3


def with_damaged_bucket(path):
    (header,) = stocked(path.parent / "other", 1, OTHER_MODEL)
    data = path_of(path.parent / "other", header).read_bytes()
    extended(path, f"{OTHER_MODEL}/{header.id}.safetensors", flipped(data, len(data) // 2))


def of_format_2(path):
    with zipfile.ZipFile(path, "w") as file:
        file.writestr(MANIFEST, '{"format": 2}')


PATHS = ["../outside", f"{MODEL}/../../outside", "/outside", "C:/outside", f"{MODEL}\\..\\x", "shape-cache.conf"]
FAULTS = {
    **{name: (lambda path, name=name: extended(path, name), "is no path in a store") for name in PATHS},
    "link": (lambda path: extended(path, f"{MODEL}/model.pin", b"/", stat.S_IFLNK), "is no plain file"),
    "twice": (lambda path: extended(path, f"{MODEL}/model.json"), "has other files than it was written with"),
    "too large": (lambda path: extended(path, f"{MODEL}/runs-{'1' * 16}.json", bytes(1001)), "is larger than 1 kB"),
    "beyond the limit": (lambda path: extended(path, f"{OTHER_MODEL}/model.json", bytes(10**6)), "the limit of 1 MB"),
    "damaged bucket": (with_damaged_bucket, "its checksum does not match"),
    "flipped": (flip, "is damaged at"),
    "cut short": (lambda path: path.write_bytes(path.read_bytes()[:-30]), "is not an export"),
    "another zip": (lambda path: zipfile.ZipFile(path, "w").close(), "is not an export"),
    "later format": (of_format_2, "has format 2, and this release reads format 1"),
    "missing": (lambda path: path.unlink(), "cannot be read (No such file"),
}


@pytest.mark.parametrize(("spoil", "cause"), FAULTS.values(), ids=FAULTS)
def test_a_bad_export_is_refused_before_anything_is_written(exported, tmp_path, monkeypatch, spoil, cause):
    monkeypatch.setenv("SHAPE_CACHE_MAX_SIZE", "1 MB")
    spoil(exported)
    before = files_in(tmp_path)
    status, output = command(tmp_path / "new", "import", exported)
    assert (status, cause in output, files_in(tmp_path)) == (2, True, before), output


@pytest.mark.parametrize("notes", [b"[" * 15_000, b"{}".ljust(900_000)], ids=["too deep", "padded"])
def test_only_small_files_that_belong_to_a_bucket_and_can_be_read_are_imported(store, exported, tmp_path, notes):
    for name in (f"{MODEL}/runs-{'1' * 16}.json", f"{MODEL}/{'1' * 16}.pin", f"{OTHER_MODEL}/model.json"):
        extended(exported, name, b'{"runs": 1}')
    answer(tmp_path / "new", "import", exported)
    assert files_in(tmp_path / "new") == files_in(store)
    (other,) = stocked(tmp_path / "other", 1, OTHER_MODEL)
    answer(tmp_path / "other", "export", "-o", deep := tmp_path / "deep.zip")
    extended(deep, f"{OTHER_MODEL}/model.json", notes)
    answer(tmp_path / "new", "import", deep)
    assert [path.stem for path in (tmp_path / "new" / OTHER_MODEL).iterdir()] == [other.id]


def test_an_import_does_not_follow_a_link_out_of_the_store(exported, tmp_path):
    for name in ("new", "outside"):
        (tmp_path / name).mkdir()
    (tmp_path / "new" / MODEL).symlink_to(tmp_path / "outside")
    status, output = command(tmp_path / "new", "import", exported)
    assert (status, "is a link" in output, files_in(tmp_path / "outside")) == (3, True, {})


def test_an_import_says_what_is_for_another_environment_and_strict_refuses_it(store, tmp_path):
    stocked(store, 2, Python="3.9")
    answer(store, "export", "-o", tmp_path / "old.zip")
    new, words = tmp_path / "new", "2 buckets: built for another environment"
    status, output = command(new, "import", tmp_path / "old.zip", "--strict")
    assert (status, words in output, new.exists()) == (1, True, False)
    status, output = command(new, "import", tmp_path / "old.zip")
    assert (status, words in output, "Python changed from 3.9 to " in output, len(ids_in(new))) == (0, True, True, 2)


def test_an_import_leaves_out_a_later_format_and_makes_room_from_older_buckets(store, exported, tmp_path, monkeypatch):
    later = of_a_later_format(tmp_path / "later")
    extended(exported, f"{MODEL}/{later.name}", later.read_bytes())
    stocked(tmp_path / "new", 2, OTHER_MODEL)
    monkeypatch.setenv("SHAPE_CACHE_MAX_SIZE", "30 kB")
    done = answer(tmp_path / "new", "import", exported, status=1)
    assert (done["evicted"], "has format 2" in done["skipped"][0], ids_in(tmp_path / "new")) == (2, True, ids_in(store))
