"""`list`, `show`, `verify`, `prune`, `remove` and `pin`."""

import os
import re
import subprocess
import sys
import time

import pytest
from support import ROOT
from support.buckets import (
    MODEL,
    OTHER_MODEL,
    SIGNING_KEY,
    answer,
    command,
    files_in,
    flip,
    ids_in,
    of_a_later_format,
    path_of,
    stocked,
)

from shape_cache.cli import main
from shape_cache.store import Store
from shape_cache.store.notes import Notes


@pytest.fixture
def headers(store):
    headers = stocked(store, 3)
    Store(store).write_notes(MODEL, Notes("Flux", labels=["dev\x1b[2J.safetensors"], hits={headers[0].id: 7}))
    return [*headers, *stocked(store, 1, OTHER_MODEL, torch="2.13.0")]


def test_no_store_command_imports_torch(store, headers, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    (tmp_path / "remote").mkdir()
    environment = {"PYTHONPATH": str(tmp_path), "SHAPE_CACHE_DIR": str(store), "SHAPE_CACHE_REMOTE": "remote"}
    environment |= {"SHAPE_CACHE_SIGNING_KEY": SIGNING_KEY}
    lines = ["list", "show aaaa", "verify", "prune", "export -o all", "remove bbbb", "import all", "pin aaaa", "push"]
    for line in lines:
        arguments = [sys.executable, ROOT / "command.py", *line.split()]
        done = subprocess.run(arguments, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, ""), line
    assert ids_in(store) == {header.id for header in headers}


def test_list_gives_a_table_in_which_a_file_name_is_only_text(store, headers):
    status, output = command(store, "list")
    head, first, second, total = output.splitlines()
    assert (status, first.split()[:3], second.split()[:2]) == (0, [MODEL, "Flux", "3"], [OTHER_MODEL, "1"])
    assert first[head.index("FILES") :] == "dev\\x1b[2J.safetensors"
    assert total.startswith("4 buckets, 4")
    assert total.endswith(f"kB of 10 GB, in {store}")
    assert answer(store, "list")["bytes"] == sum(path_of(store, header).stat().st_size for header in headers)


def test_show_takes_a_hash_an_id_or_a_file_name_and_says_what_is_for_another_environment(store, headers):
    by_name = answer(store, "show", "dev\x1b[2J.safetensors")
    assert by_name == answer(store, "show", "AAAA")
    assert {bucket["id"]: bucket["hits"] for bucket in by_name["buckets"]}[headers[0].id] == 7
    status, output = command(store, "show", headers[3].id[:8])
    assert (status, "torch changed from 2.13.0 to " in output, f"KEY OF {headers[3].id}" in output) == (0, True, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["remove", MODEL, "../.."], "has no model or bucket '../..'"),
        (["remove", "aaa"], "has no model or bucket 'aaa'"),
        (["remove", ""], "has no model or bucket ''"),
        (["remove", "cccc"], "could be model cccc000000000000 or model cccc111111111111"),
        (["prune", "--max-size", "10"], "must be a size with its unit"),
        (["prune", "--unused-days", "-1"], "is not a whole number of days"),
        (["push"], "There is no remote"),
    ],
)
def test_bad_input_exits_with_2_and_changes_nothing(store, headers, arguments, cause):
    for digit in "01":
        stocked(store, 1, "cccc" + digit * 12)
    before = files_in(store)
    status, output = command(store, *arguments)
    assert (status, cause in output, files_in(store)) == (2, True, before), output


def test_a_mistyped_store_is_not_taken_for_an_empty_one(tmp_path):
    assert command(tmp_path / "typo", "verify") == (2, f"shape-cache verify: {tmp_path / 'typo'} is not a folder.\n")


def test_verify_finds_damage_and_prune_removes_just_that(store, headers):
    assert command(store, "verify") == (0, "4 intact, 0 damaged, 0 of a newer format.\n")
    later, (dead, alive) = of_a_later_format(store), (store / MODEL / f"{digit * 12}.tmp" for digit in "01")
    for path in (dead, alive, store / MODEL / "mine.txt"):
        path.touch()
    os.utime(dead, (1, 1))
    flip(path_of(store, headers[1]))
    before = files_in(store)
    found = answer(store, "verify", status=1)
    assert (found["intact"], [item["id"] for item in found["damaged"]]) == (3, [headers[1].id])
    assert "has format 2, and this release reads format 1" in found["newer"][0]["problem"]
    assert answer(store, "verify", OTHER_MODEL)["intact"] == 1
    planned = answer(store, "prune", "--dry-run")
    assert files_in(store) == before
    assert answer(store, "prune") == planned | {"dry_run": False}
    assert {path.name for path in before.keys() - files_in(store).keys()} == {dead.name, f"{headers[1].id}.safetensors"}
    assert (command(store, "verify")[0], later.exists()) == (0, True)


def test_prune_keeps_to_a_size_and_an_age_but_leaves_pins_and_later_formats(store, headers):
    later = of_a_later_format(store)
    assert answer(store, "pin", headers[0].id)["pinned"] == [{"model_hash": MODEL, "id": headers[0].id}]
    Store(store).touch(headers[1])
    assert [item["id"] for item in answer(store, "prune", "--max-size", "40 kB")["removed"]] == [headers[3].id]
    assert [item["id"] for item in answer(store, "prune", "--unused-days", "30")["removed"]] == [headers[2].id]
    assert "stays over the limit" in command(store, "prune", "--max-size", "1kB")[1]
    assert ids_in(store) == {headers[0].id, later.stem}


def test_remove_stops_at_a_pin_until_it_is_forced_or_lifted(store, headers):
    answer(store, "pin", MODEL, headers[1].id)
    status, output = command(store, "remove", OTHER_MODEL, headers[0].id)
    assert (status, "is pinned" in output, len(ids_in(store))) == (2, True, 4)
    assert "pinned with its whole model" in command(store, "unpin", headers[0].id)[1]
    assert len(answer(store, "remove", headers[0].id, "--force")["removed"]) == 1
    answer(store, "unpin", MODEL)
    assert len(answer(store, "remove", MODEL)["removed"]) == 2
    assert [path.name for path in store.iterdir()] == [OTHER_MODEL]


def test_long_work_shows_progress(store, headers, monkeypatch):
    load = Store.load
    monkeypatch.setattr(Store, "load", lambda *arguments: time.sleep(1.4) or load(*arguments))
    assert re.search(r"Verifying: .*[1-4]/4", command(store, "verify")[1])


def test_list_in_the_usual_folder_says_where_comfyui_keeps_its_builds(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("SHAPE_CACHE_DIR")
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: tmp_path)
    assert main(["list"]) == 0
    assert re.search(r"ComfyUI keeps its builds elsewhere.*--store .*user.__shape_cache", capsys.readouterr().out)
