"""The shared tier: a folder, a real S3 server, and remotes that are slow, dead or not to be trusted."""

import errno
import json
import logging
import os
import shutil
import socket
import threading
from types import SimpleNamespace

import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from support.buckets import SIGNING_KEY, answer, command, files_in, flip, ids_in
from support.s3 import free_ports
from support.toys import NEVER_BUILD, Compiled, Plain, Toy, in_new_process, spoil

import shape_cache
from shape_cache.doctor.findings import examine
from shape_cache.store import bucket_file, shared, signing, uploads
from shape_cache.store.config import RemoteConfig
from shape_cache.store.remote import Remote

pytestmark = pytest.mark.xdist_group("remote")


@pytest.fixture
def configure(monkeypatch):
    def set_all(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name if name.isupper() else f"SHAPE_CACHE_{name.upper()}", str(value))

    set_all(signing_key=SIGNING_KEY)
    return set_all


@pytest.fixture
def remote(tmp_path, configure):
    (folder := tmp_path / "share [1]").mkdir()
    configure(remote=folder)
    return folder


@pytest.fixture
def published(remote, warm_store):
    """The toy's bucket on the remote."""
    assert answer(warm_store, "push")["buckets"] == 1
    return next(remote.glob(f"*/*/{ids_in(warm_store).pop()}.signed"))


@pytest.fixture
def worker(tmp_path_factory):
    """Makes one that has an empty disk and never builds."""
    return lambda *model: Compiled(tmp_path_factory.mktemp("worker"), *model, **NEVER_BUILD)


def test_a_build_is_uploaded_and_another_worker_reads_through_to_its_own_disk(remote, store, tmp_path):
    builder = Compiled(store, Toy(Plain))
    assert (builder().builds, builder.handle.wait(60)) == (1, True)
    job = Compiled(tmp_path / "second", Toy(Plain), freeze_after_warmup=True)()
    assert (job.builds, job.compiled, job.run["frozen"], job.reasons) == (0, True, True, "")
    shutil.rmtree(remote)
    job = Compiled(tmp_path / "second", Toy(Plain), **NEVER_BUILD)()
    assert (job.compiled, f"The remote {remote} does not exist." in job.reasons) == (True, True)


def test_a_read_only_remote_is_read_and_never_written(published, remote, configure, worker, store):
    configure(remote_read_only="true")
    before, builder = files_in(remote), Compiled(store, Toy(Plain))
    assert (worker()().compiled, builder().builds, builder.handle.wait(60)) == (True, 1, True)
    assert (command(store, "push")[0], files_in(remote)) == (2, before)


def content(path):
    return path.read_bytes().partition(b"\n")[2]


def name_of(path):
    return "/".join(path.parts[-3:])


FORGERIES = {
    "unsigned": (lambda path: path.write_bytes(content(path)), "is not signed"),
    "emptied": (lambda path: path.write_bytes(b""), "is not signed"),
    "another key": (lambda path: path.write_bytes(signing.sign(b"other", name_of(path), content(path))), "another key"),
    "changed": (flip, "has been changed since"),
    "under another name": (lambda path: path.rename(path.with_stem("0" * 16)), "has been changed since"),
}


@pytest.mark.parametrize(("forge", "cause"), FORGERIES.values(), ids=FORGERIES)
def test_what_is_not_signed_with_the_key_is_refused_unread(published, tmp_path, monkeypatch, forge, cause):
    forge(published)
    parsed = []
    monkeypatch.setattr(bucket_file, "_metadata", parsed.append)
    job = Compiled(tmp_path / "second", **NEVER_BUILD)()
    assert (job.eager, "was refused" in job.reasons, cause in job.reasons) == (True, True, True)
    assert (parsed, ids_in(tmp_path / "second")) == ([], set())


def test_a_build_replaces_a_refused_bucket_and_the_remote_mends_a_damaged_disk(published, worker, tmp_path, warm_store):
    flip(next(warm_store.glob("*/*.safetensors")))
    toy = Compiled(warm_store, **NEVER_BUILD)
    assert (toy().eager, toy().compiled) == (True, True)
    flip(published)
    builder = Compiled(tmp_path / "second")
    assert (builder().builds, builder.handle.wait(60), worker()().compiled) == (1, True, True)


def test_one_faulty_worker_costs_the_fleet_nothing(published, remote, warm_store, worker, monkeypatch):
    answer(warm_store, "pin", *ids_in(warm_store))
    before, kept = files_in(remote), {*warm_store.glob("*/*.safetensors"), *warm_store.glob("*/*.pin")}
    with monkeypatch.context() as patch:
        spoil(patch, lambda results: [result + 1 for result in results])
        faulty = Compiled(warm_store, **NEVER_BUILD)
        assert ("was retired" in faulty().reasons, faulty().eager, faulty.handle.wait(60)) == (True, True, True)
        assert "was retired" in Compiled(warm_store, **NEVER_BUILD, verify=False)().reasons  # it is not trusted again
    assert (files_in(remote), [path.exists() for path in kept]) == (before, [True, True])
    assert (worker()().compiled, Compiled(warm_store, **NEVER_BUILD)().compiled) == (True, True)


def test_a_read_error_is_no_refusal_whatever_the_folders_name(published, worker, monkeypatch):
    def failing(system, path, *_, **__):
        raise OSError(errno.EIO, "Input/output error", "/srv/orange-cache")

    monkeypatch.setattr(shared, "REFRESH_SECONDS", 0)
    toy = worker()
    with monkeypatch.context() as patch:
        patch.setattr(LocalFileSystem, "cat_file", failing)
        assert "failed (Input/output error)" in toy().reasons
    assert toy().compiled


def test_an_object_in_a_folder_is_replaced_and_never_copied_over(published, warm_store, monkeypatch):
    def as_on_windows(source, target):
        raise FileExistsError

    monkeypatch.setattr(os, "rename", as_on_windows)
    before = published.stat().st_ino
    answer(warm_store, "push")
    assert published.stat().st_ino != before


def test_googles_missing_bucket_and_denials_are_named():
    def listing(path, **_):
        if path.partition("/")[0] != "there" or "/" in path:
            raise FileNotFoundError(path)
        return []

    def remote(bucket):
        """With what gcsfs raises."""
        remote = Remote(RemoteConfig(f"gs://{bucket}/prefix", b""))
        remote._opened = SimpleNamespace(ls=listing, async_impl=True, protocol=("gs", "gcs")), f"{bucket}/prefix"
        return remote

    remote("there").check()
    with pytest.raises(FileNotFoundError):
        remote("mistyped").check()
    for error in (OSError("Forbidden: b/there/o"), type("HttpError", (Exception,), {"code": 401})()):
        assert "denies access" in remote("there").failure(error)


def test_a_worker_in_another_environment_is_told_what_differs(published, worker, monkeypatch):
    built_with = torch.__version__
    monkeypatch.setattr(torch, "__version__", "9.0.1")
    assert f"torch changed from {built_with} to 9.0.1" in worker()().reasons


def test_a_worker_that_cannot_write_to_its_disk_is_served_from_memory(published, tmp_path):
    (tmp_path / "file").touch()
    assert Compiled(tmp_path / "file" / "store", **NEVER_BUILD)().compiled


def test_a_running_worker_picks_up_what_is_published_later(remote, worker, warm_store, monkeypatch):
    toy = worker()
    assert toy().eager
    answer(warm_store, "push")
    assert toy().eager  # it does not ask again at once
    monkeypatch.setattr(shared, "REFRESH_SECONDS", 0)
    assert toy().compiled


def test_a_hung_remote_is_waited_for_once_and_its_late_answer_serves_later_jobs(
    published, configure, worker, monkeypatch
):
    configure(remote_timeout=0.3)
    answers, versions, waits = threading.Event(), Remote.versions, []
    monkeypatch.setattr(Remote, "versions", lambda *arguments: answers.wait(120) and versions(*arguments))
    result = shared.futures.Future.result
    monkeypatch.setattr(
        shared.futures.Future, "result", lambda self, timeout: waits.append(timeout) or result(self, timeout)
    )
    toy = worker()
    for job in (toy(), toy(), toy()):
        assert (job.eager, "does not answer in time" in job.reasons) == (True, True)
    assert 0 < waits[0] <= 0.3
    assert waits[1:] == [0, 0]
    answers.set()
    for thread in [thread for thread in threading.enumerate() if thread.name == "Shape Cache remote"]:
        thread.join(10)
    assert (toy().compiled, toy.handle.report()["store"]["problems"]) == (True, [])


@pytest.mark.s3  # ahead of the slow tests, since a new SeaweedFS stores nothing in its first 15 seconds
def test_an_s3_reader_finds_nothing_at_first_and_cannot_push(s3, warm_store, configure, worker):
    configure(remote="s3://tests/served/", **s3.environment("reader"))
    assert "nothing has been built" in worker()().reasons
    status, output = command(warm_store, "push")
    assert (status, "denies access" in output) == (3, True)


@pytest.mark.parametrize("listens", [True, False], ids=["silent", "refusing"])
def test_a_dead_s3_server_fails_no_job_and_keeps_no_process_alive(warm_store, tmp_path, configure, listens):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1] if listens else free_ports(1)[0]
        configure(remote="s3://tests/dead", remote_timeout=2, AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}")
        configure(AWS_ACCESS_KEY_ID="id", AWS_SECRET_ACCESS_KEY="secret")
        script = """
            job = Compiled("store", **NEVER_BUILD)()
            from shape_cache.store import open_store
            tiers = open_store("store")
            tiers.write(*tiers.load(*tiers.entries()[0][:2])[:2])
            assert not tiers.wait(0.1)
            """
        job = in_new_process(script, tmp_path)
        assert (job.compiled, "The remote s3://tests/dead " in job.reasons) == (True, True)
        assert command(warm_store, "push")[0] == 3


def test_an_upload_is_tried_again_and_then_given_up_with_a_message(remote, warm_store, monkeypatch, caplog):
    tiers = shape_cache.store.open_store(warm_store)
    header, blobs, _ = tiers.load(*tiers.entries()[0][:2])
    remote.rmdir()
    monkeypatch.setattr(uploads, "_PAUSES", (0.01, 0.01))
    tiers.write(header, blobs)
    assert (tiers.wait(60), "`shape-cache push` sends them" in caplog.text, remote.exists()) == (False, True, False)
    assert "A build was not uploaded" in tiers.status()["problems"][0]
    failure = Remote.failure
    monkeypatch.setattr(Remote, "failure", lambda *arguments: remote.mkdir() or failure(*arguments))
    tiers.write(header, blobs)
    assert (tiers.wait(60), tiers.status()["problems"], len(list(remote.glob("*/*/*.signed")))) == (True, [], 2)


def test_a_workflow_or_a_call_cannot_name_a_remote(store):
    with pytest.raises(shape_cache.SettingError, match="remote"):
        shape_cache.compile(Toy(), store, remote="s3://elsewhere")


@pytest.mark.s3
def test_s3_serves_a_reader_refuses_forgeries_and_reports_wrong_settings(s3, warm_store, configure, worker):
    configure(remote="s3://tests/served/", **s3.environment())
    answer(warm_store, "push")
    configure(**s3.environment("reader"))
    assert worker()().compiled
    assert examine(torch.device("cpu"), warm_store)["ok"]
    (path,) = s3.files.glob(f"tests/served/*/*/{ids_in(warm_store).pop()}.signed")
    for forged in (s3.files.cat_file(path).partition(b"\n")[2], b""):
        s3.files.pipe_file(path, forged)
        assert "was refused: it is not signed" in worker()().reasons
    configure(remote="s3://no-such-bucket/served", **s3.environment())
    assert "s3://no-such-bucket/served does not exist" in worker()().reasons
    assert not examine(torch.device("cpu"), warm_store)["ok"]


@pytest.mark.s3
def test_no_secret_reaches_a_log_a_report_a_file_or_a_message(s3, warm_store, configure, worker, caplog, tmp_path):
    caplog.set_level(logging.DEBUG)
    key, secret, _ = s3.environment().values()
    said = []
    for url, password in (
        ("s3://tests/secrets", secret),
        ("s3://tests/x", "wrong-secret"),
        ("nope://me:pass@x/y?pass", ""),
    ):
        configure(remote=url, remote_options=json.dumps({"key": key, "secret": password, "endpoint_url": s3.url}))
        said += [command(warm_store, "push"), command(warm_store, "list", "--json")]
        toy = worker()
        assert toy().compiled == (password == secret)
        said += [toy.handle.report(), examine(torch.device("cpu"), warm_store)]
    said += [caplog.text, files_in(warm_store), s3.files.cat(s3.files.find("tests/secrets"))]
    assert "denies access" in str(said)
    assert "nope://x/y has a protocol that fsspec does not know" in str(said)
    assert [word for word in (SIGNING_KEY, key, secret, "wrong-secret", "me:pass", "?pass") if word in str(said)] == []
