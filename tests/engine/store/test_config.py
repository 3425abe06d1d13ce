import re

import pytest
from support.buckets import SIGNING_KEY, command, ids_in, looked_up, made_up, stocked

from shape_cache.store import open_store
from shape_cache.store.config import FILE, read_config
from shape_cache.util.amounts import parse_size, size_words


@pytest.mark.parametrize(
    ("text", "size"), [("10 GB", 10**10), ("500m", 5 * 10**8), (" 1.5GiB", 3 * 2**29), ("0", None), ("None", None)]
)
def test_sizes_are_read_as_typed(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["10", "1,5 GB", "-1GB", "GB", "ten gigabytes", "1e3 MB"])
def test_a_size_that_could_be_misread_is_refused(text):
    with pytest.raises(ValueError, match="with its unit"):
        parse_size(text)


def test_sizes_are_shown_with_three_digits():
    sizes = (0, 999, 999_499, 999_501, 12_345_678, 10**10)
    assert list(map(size_words, sizes)) == ["0 B", "999 B", "999 kB", "1 MB", "12.3 MB", "10 GB"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_is_read_as_editors_save_it_and_the_environment_comes_first(tmp_path, monkeypatch, encoding):
    lines = ["# ours", "", "  Max_Size=2 GB  # for now", 'remote = "\\\\server\\100% cache"', "remote-timeout = 2.5 s"]
    (tmp_path / FILE).write_text("\r\n".join([*lines, f"signing_key = {SIGNING_KEY}"]), encoding, newline="")
    monkeypatch.setenv("SHAPE_CACHE_REMOTE_READ_ONLY", "Yes ")
    monkeypatch.setenv("SHAPE_CACHE_REMOTE_TIMEOUT", "4")
    config = read_config(tmp_path)
    assert (config.max_size, config.remote.url, config.problems) == (2 * 10**9, "\\\\server\\100% cache", ())
    assert (config.remote.read_only, config.remote.timeout) == (True, 4)
    assert SIGNING_KEY not in repr(config)
    monkeypatch.setenv("SHAPE_CACHE_CONFIG", str(tmp_path / FILE))
    assert read_config(tmp_path / "elsewhere") == config


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("max_size = 1 secret", "max_size in .* must be a size with its unit"),
        ("signing_kye = secret", "no known setting on line 2; a line is like `signing_key = ...`"),
        ("secret", "no known setting on line 2"),
        ("[secret]", "no known setting on line 2"),
        ("= secret", "no known setting on line 2"),
        ("signing_key = secret", "must have 32 characters or more"),
        ("remote = s3://secret", "needs a signing key"),
        ("remote_options = {secret}", "must be a JSON object"),
        ("remote = /srv/share #secret", "has a # on line 2 that may start a comment or belong to remote; put the"),
        ("remote_options = " + "[" * 9999, "must be a JSON object"),
        ("remote_options = " + '"' * 9999, "must be a JSON object"),
        ("remote_timeout = 0", "must be seconds"),
        ("remote_read_only = true", "sets remote_read_only a second time on line 2"),
    ],
    ids=lambda text: text[:30],
)
def test_a_wrong_setting_is_named_without_its_value_and_evicts_nothing(tmp_path_factory, monkeypatch, line, cause):
    store = tmp_path_factory.mktemp("store")
    headers = stocked(store, 2)
    (store / FILE).write_text(f"remote_read_only = no\n{line}\n")
    if "max_size" not in line:
        monkeypatch.setenv("SHAPE_CACHE_MAX_SIZE", "1 kB")
    local = open_store(store)
    local.write(*made_up(2))
    (problem,) = looked_up(local, headers[0]).problems
    assert re.search(cause, problem)
    assert "secret" not in problem
    assert command(store, "prune") == (2, f"shape-cache prune: {problem}\n")
    assert len(ids_in(store)) == 3


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ('"/srv/share #2/cache"', "/srv/share #2/cache"),
        ("'/srv/a ; b' #ours", "/srv/a ; b"),
        ("/srv/share#2;x  # ours", "/srv/share#2;x"),
        ("/srv/it's ; that's ours", "/srv/it's"),
    ],
)
def test_a_comment_is_no_part_of_a_value_and_a_quoted_mark_is(tmp_path, typed, url):
    lines = f"remote = {typed}", f"signing_key = {SIGNING_KEY} ; prod", 'remote_options = {"a": "b #c"} #d'
    (tmp_path / f"{FILE}.txt").write_text("\n".join(lines))  # as Notepad names it
    remote = read_config(tmp_path).remote
    assert (remote.url, remote.signing_key.decode(), remote.options) == (url, SIGNING_KEY, {"a": "b #c"})
    (tmp_path / FILE).touch()
    assert "keep one of the two" in read_config(tmp_path).problems[0]


def test_a_file_in_a_windows_code_page_is_refused_and_not_misread(tmp_path):
    (tmp_path / FILE).write_text(f"remote = /srv/caf\u00e9\nsigning_key = {SIGNING_KEY}", "cp1252")
    assert "it is not UTF-8 text; save it as UTF-8" in read_config(tmp_path).problems[0]


def test_a_named_file_must_exist(tmp_path, monkeypatch):
    monkeypatch.setenv("SHAPE_CACHE_CONFIG", str(tmp_path / "missing"))
    assert "missing cannot be read (No such file" in read_config(tmp_path).problems[0]
