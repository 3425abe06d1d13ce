"""Jobs in real processes, on a store or an Inductor folder that fails. Each job is compared with eager."""

import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT
from support.buckets import answer, files_in, flip, ids_in
from support.toys import NEVER_BUILD, SHARING_HEADERS, Compiled, Plain, Toy, in_new_process

from shape_cache.compiler import scratch
from shape_cache.store import Store, bucket_file

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs SIGKILL and mounts")


@pytest.fixture
def mounting():
    """Gives the command under which a process has mounts of its own. Permissions would not stop root."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("this machine allows no mount namespace")
    return lambda mounts: ["unshare", "-rm", "sh", "-ec", f'{mounts}; exec "$@"', "sh"]


def test_four_processes_build_one_bucket_at_once_and_one_is_killed_as_it_writes(warm_store, tmp_path):
    before = ids_in(warm_store)
    script = """
        import glob, multiprocessing, time
        import torch._inductor.compile_fx  # once for all five
        sync = os.fsync
        def all_at_once(descriptor):
            open(f"ready-{os.getpid()}", "w").close()
            deadline = time.monotonic() + 500
            while len(glob.glob("ready-*")) < 5 and time.monotonic() < deadline:
                time.sleep(0.01)
            if multiprocessing.current_process().name == "dies":
                os.kill(os.getpid(), 9)
            sync(descriptor)
        def build():
            os.fsync = all_at_once
            job = Compiled("store", Toy(Plain))()
            assert (job.builds, job.compiled, job.reasons) == (1, True, ""), job
        fork = multiprocessing.get_context("fork")
        five = [fork.Process(target=build, name=name) for name in ("dies", *["lives"] * 4)]
        for process in five:
            process.start()
        ends = [process.join() or process.exitcode for process in five]
        assert ends == [-9, 0, 0, 0, 0], ends
        job = Compiled("store", Toy(Plain), **NEVER_BUILD)()
        """
    assert in_new_process(script, tmp_path).compiled
    assert (answer(warm_store, "verify")["intact"], before < ids_in(warm_store)) == (2, True)
    assert Compiled(warm_store, Toy(Plain), **NEVER_BUILD)().compiled
    assert Compiled(tmp_path / "apart", Toy(Plain))().builds == 1  # the five share a hash seed, and this has another
    assert ids_in(tmp_path / "apart") == ids_in(warm_store) - before
    (leftover,) = warm_store.glob("*/*.tmp")
    os.utime(leftover, (1, 1))
    assert Compiled(warm_store, Toy(Plain), dynamic=False)().builds == 1
    assert not leftover.exists()


def test_a_full_disk_loses_nothing_and_the_bucket_is_stored_once_there_is_room(warm_store, tmp_path, mounting):
    warm_store.rename(tmp_path / "before")
    mounts = "mkdir store; mount -t tmpfs -o size=2m full store; cp -r before/* store; cat /dev/zero >store/filler || :"
    script = """
        import shutil
        assert Compiled("store", **NEVER_BUILD)().compiled
        toy = Compiled("store", Toy(Plain))
        job = toy()
        os.remove("store/filler")
        assert toy().builds == 0
        shutil.copytree("store", "after")
        """
    job = in_new_process(script, tmp_path, mounting(mounts))
    assert (job.builds, job.compiled, "No space left on device" in job.reasons) == (1, True, True)
    assert (answer(tmp_path / "after", "verify")["intact"], list(tmp_path.glob("after/*/*.tmp"))) == (2, [])
    assert Compiled(tmp_path / "after", Toy(Plain), **NEVER_BUILD)().compiled


def test_a_read_only_store_and_inductor_folder_serve_and_take_nothing(warm_store, tmp_path, mounting):
    before = files_in(warm_store)
    script = """
        restored = Compiled("store", freeze_after_warmup=True)()
        assert (restored.builds, restored.compiled, restored.run["frozen"]) == (0, True, True), restored
        job = Compiled("store", Toy(Plain))()
        """
    mounts = mounting("mount --bind store store; mount -o remount,ro,bind store")
    job = in_new_process(script, tmp_path, mounts, TORCHINDUCTOR_CACHE_DIR=str(warm_store))
    assert (job.builds, job.compiled, "Read-only file system" in job.reasons) == (1, True, True)
    assert files_in(warm_store) == before


DAMAGE = {"emptied": lambda path: os.truncate(path, 0), "cut": lambda path: os.truncate(path, path.stat().st_size // 2)}
DAMAGE["flipped"] = flip


def spoil_all(folder, damage):
    for path in folder.rglob("*"):
        if path.is_file() and path.stat().st_size:
            damage(path)


def test_a_process_whose_every_stored_file_is_damaged_finishes_and_heals_the_store(warm_store, tmp_path):
    for name, damage in DAMAGE.items():
        spoil_all(shutil.copytree(warm_store, tmp_path / name), damage)
    script = f"""
        for name in {list(DAMAGE)}:
            toy = Compiled(name, freeze_after_warmup=True)
            first, job = toy(), toy()  # damage past the header shows only once the first has begun, frozen
            assert "is damaged" in first.reasons, first
            assert (first.builds + job.builds, job.compiled) == (1, True), job
        """
    in_new_process(script, tmp_path, **SHARING_HEADERS)
    for name in DAMAGE:
        assert answer(tmp_path / name, "verify")["intact"] == 1
        healed = Compiled(tmp_path / name, freeze_after_warmup=True)()
        assert (healed.builds, healed.compiled, healed.run["frozen"], healed.reasons) == (0, True, True, "")


def test_a_damaged_inductor_folder_reaches_neither_a_restore_nor_a_build(tmp_path):
    """Its path has what a Windows user's name may have, which Inductor does not quote."""
    (temporary := tmp_path / "user's files").mkdir()
    folders = {"TMPDIR": str(temporary), "TORCHINDUCTOR_CACHE_DIR": str(temporary / "inductor")}
    script = """
        restored = Compiled("first", verify=False)()
        assert restored.compiled, restored
        assert Compiled("first", **NEVER_BUILD, verify=False)().compiled
        job = Compiled("second", verify=False)()
        """
    in_new_process(script, tmp_path, **folders)
    shutil.rmtree(tmp_path / "second")
    assert {".so", ".py", ".cpp", ".gch"} <= {path.suffix.replace(".pch", ".gch") for path in temporary.rglob("*")}
    spoil_all(temporary, DAMAGE["cut"])
    job = in_new_process(script, tmp_path, **folders)
    assert (job.builds, job.compiled, job.reasons) == (1, True, "")
    shutil.rmtree(temporary)  # hundreds of megabytes


def test_a_living_process_keeps_its_build_folder_and_nothing_else_stays(warm_store):
    assert Compiled(warm_store, **NEVER_BUILD)().compiled
    own, parent = scratch.own_folder(), scratch.own_folder().parent
    ended, young, kernel = parent / "build-ended", parent / "build-young", parent / "k0.so"
    for folder in (ended, young):
        shutil.copytree(own, folder, ignore=shutil.ignore_patterns("??", "triton", "locks"))
    kernel.touch()
    assert list(ended.glob("k*.so"))  # a restore's
    for path in (own, ended, kernel):
        os.utime(path, (1, 1))
    scratch.prune(parent)
    assert [path.exists() for path in (own, young, ended, kernel)] == [True, True, False, False]


def test_a_bucket_that_another_process_evicts_in_the_middle_of_a_restore(warm_store, monkeypatch):
    def evict():
        line = [sys.executable, ROOT / "command.py", "prune", "--max-size", "1kB", "--store", warm_store]
        subprocess.run(line, check=True, capture_output=True)
        assert not ids_in(warm_store)

    kept, decode, load = shutil.copytree(warm_store, warm_store.with_name("kept")), bucket_file.decode, Store.load
    with monkeypatch.context() as patch:
        patch.setattr(bucket_file, "decode", lambda *arguments: evict() or decode(*arguments))
        toy = Compiled(warm_store, **NEVER_BUILD)
        assert (toy().compiled, toy().compiled) == (True, True)
    shutil.copytree(kept, warm_store, dirs_exist_ok=True)
    with monkeypatch.context() as patch:
        patch.setattr(Store, "load", lambda *arguments: evict() or load(*arguments))
        missed = Compiled(warm_store, **NEVER_BUILD)()
        assert (missed.eager, "was evicted or removed" in missed.reasons) == (True, True)
    assert (Compiled(warm_store, freeze_after_warmup=True)().builds, len(ids_in(warm_store))) == (1, 1)


def test_a_refused_replace_keeps_the_old_file_and_is_made_up_for(warm_store, tmp_path):
    script = """
        import glob
        refusals = 0
        def as_on_windows(event, arguments):
            global refusals
            if event == "os.rename" and str(arguments[1]).endswith(".safetensors") and refusals:
                refusals -= 1
                raise PermissionError(13, "Access is denied")
        sys.addaudithook(as_on_windows)
        buckets = lambda: len(glob.glob("store/*/*.safetensors"))

        refusals = 1000
        toy = Compiled("store", Toy(Plain))
        job = toy()
        assert buckets() == 1 and not glob.glob("store/*/*.tmp")
        refusals = 2  # a virus scanner lets go
        assert toy().compiled and buckets() == 2

        refusals = 1000
        from shape_cache.store import Store
        local = Store("store")
        for header in local.list(job.run["model_hash"]).headers:
            local.write(header, local.read(header))  # it is there already, which will do
        """
    job = in_new_process(script, tmp_path)
    assert (job.compiled, "Access is denied" in job.reasons) == (True, True)
    assert answer(warm_store, "verify")["intact"] == 2
    assert Compiled(warm_store, Toy(Plain), **NEVER_BUILD)().compiled


def test_a_job_that_uses_a_live_bucket_keeps_it_from_eviction(warm_store):
    toy = Compiled(warm_store, **NEVER_BUILD)
    toy()
    (path,) = warm_store.glob("*/*.safetensors")
    os.utime(path, (1, 1))
    assert toy().compiled
    assert answer(warm_store, "prune", "--unused-days", "1")["removed"] == []
