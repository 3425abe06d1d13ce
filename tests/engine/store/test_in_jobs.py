import json
import re

import pytest
import safetensors.numpy
from support import ROOT
from support.buckets import flipped
from support.toys import NEVER_BUILD, Block, Compiled, Toy, in_new_process
from support.versions import batch_like_1

from shape_cache.store import Store, UnreadableBucket, bucket_file, store_folder


def bucket_path(store):
    (path,) = store.glob("*/*.safetensors")
    return path


def test_a_bucket_is_one_safetensors_file_with_its_kernels_and_no_weights(warm_store):
    toy = Compiled(warm_store)
    path = bucket_path(warm_store)
    assert path.parent.name == toy().run["model_hash"]
    assert re.fullmatch(r"[0-9a-f]{16}/[0-9a-f]{16}\.safetensors", path.relative_to(warm_store).as_posix())
    with safetensors.safe_open(path, "numpy") as file:
        header, names = file.metadata()["header"], list(file.keys())
        constants = safetensors.deserialize(file.get_tensor("constants").tobytes())
    assert {"format", "model", "region", "dynamic", "torch", "Python", "device"} <= json.loads(header)["key"].keys()
    assert json.dumps(str(ROOT))[1:-1] not in header
    assert any(name.startswith("cpp/") for name in names)
    assert constants == []


def test_a_new_process_with_no_compiler_and_no_inductor_folder_restores(warm_store, tmp_path):
    script = f"job = Compiled({str(warm_store)!r}, freeze_after_warmup=True)({batch_like_1(2)}, tokens=11)"
    job = in_new_process(script, tmp_path, CXX=str(tmp_path / "no-compiler"))
    assert (job.builds, job.compiler_runs, job.run["restored"], job.compiled) == (0, 0, 1, True)


DAMAGE = {
    "emptied": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "header flipped": lambda data: flipped(data, data.index(b"Block")),
    "description flipped": lambda data: flipped(data, data.index(b"built_for")),
    "kernel flipped": lambda data: flipped(data, len(data) // 2),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_a_reported_miss_and_the_next_build_heals_it(warm_store, damage):
    path = bucket_path(warm_store)
    path.write_bytes(damage(path.read_bytes()))
    frozen = Compiled(warm_store, **NEVER_BUILD)
    for miss in (frozen(), frozen()):
        assert (miss.builds, miss.run["restored"], miss.eager) == (0, 0, True)
        assert f"The stored build {path.name} is damaged" in miss.reasons
    rebuilt = Compiled(warm_store)(tokens=7)
    assert (rebuilt.builds, rebuilt.compiled) == (1, True)
    assert "is damaged" in rebuilt.reasons
    healed = frozen()
    assert (healed.builds, healed.compiled, healed.reasons) == (0, True, "")


def test_no_flipped_byte_passes_as_other_content(warm_store):
    path = bucket_path(warm_store)
    data, model = path.read_bytes(), path.parent.name
    (header,) = Store(warm_store).list(model).headers
    blobs = Store(warm_store).read(header)
    end_of_header = 8 + int.from_bytes(data[:8], "little")
    for index in (*range(end_of_header), *range(end_of_header, len(data), 997)):
        path.write_bytes(flipped(data, index))
        store = Store(warm_store)
        try:
            found = [(listed, store.read(listed)) for listed in store.list(model).headers]
        except UnreadableBucket:
            continue
        assert found in ([], [(header, blobs)]), index


def test_a_restore_that_would_have_to_build_is_a_reported_miss(warm_store):
    store = Store(warm_store)
    (header,) = store.list(bucket_path(warm_store).parent.name).headers
    store.write(header, {name: blob for name, blob in store.read(header).items() if not name.startswith("cpp/")})
    frozen = Compiled(warm_store, **NEVER_BUILD)
    for job in (frozen(), frozen()):
        assert (job.builds, job.compiler_runs, job.eager) == (0, 0, True)
        assert "which would have to be built" in job.reasons


def test_a_newer_format_is_reported_and_left_alone(warm_store, monkeypatch):
    store, path = Store(warm_store), bucket_path(warm_store)
    (header,) = store.list(path.parent.name).headers
    blobs = store.read(header)
    with monkeypatch.context() as patch:
        patch.setattr(bucket_file, "FORMAT", 2)
        newer = bucket_file.encode(header, blobs)
    path.unlink()
    path.with_stem("0" * 16).write_bytes(newer)
    job = Compiled(warm_store)()
    assert job.builds == 1
    assert "has format 2, and this release reads format 1" in job.reasons
    assert path.with_stem("0" * 16).read_bytes() == newer


def test_a_bucket_without_a_description_is_restored_and_the_header_keeps_its_first_fields(warm_store):
    path = bucket_path(warm_store)
    with safetensors.safe_open(path, "numpy") as file:
        metadata, names = file.metadata(), file.keys()
        tensors = {name: file.get_tensor(name) for name in names}
    first_fields = ["key", "region_name", "graph", "coverage", "steps", "build_seconds", "backed_because"]
    assert list(json.loads(metadata["header"])) == first_fields  # a reader from before `about` refuses any other
    path.write_bytes(safetensors.numpy.save(tensors, {k: v for k, v in metadata.items() if not k.startswith("about")}))
    (path.parent / "model.json").unlink()
    job = Compiled(warm_store, **NEVER_BUILD)()
    assert (job.run["restored"], job.compiled) == (1, True)


def test_a_write_that_fails_leaves_the_old_file_and_no_other(warm_store, monkeypatch):
    store, path = Store(warm_store), bucket_path(warm_store)
    (header,) = store.list(path.parent.name).headers
    before = {file: file.read_bytes() for file in path.parent.iterdir()}

    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        store.write(header, {"program.py": b"other"})
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


def test_an_unwritable_store_costs_persistence_and_not_the_job(tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    toy = Compiled(tmp_path / "file" / "store", freeze_after_warmup=True)
    first, second = toy(), toy(batch_like_1(2), 9)
    assert (first.builds, first.compiled) == (1, True)
    assert "a restart will lose it" in first.reasons
    assert "set SHAPE_CACHE_DIR to a folder that you can write to" in first.reasons
    assert (second.builds, second.compiled, second.run["frozen"]) == (0, True, True)


def test_edited_code_never_gets_the_old_kernels(warm_store, monkeypatch):
    monkeypatch.setattr(Block, "mix", lambda self, x, context: self.down(self.up(x).relu()))
    job = Compiled(warm_store, Toy(), verify=False)()
    assert job.builds == 1
    assert "the blocks' code changed" in job.reasons


def helper(x):
    return x * 2


def test_an_edited_helper_function_makes_a_frozen_model_warm_up_afresh(store, monkeypatch):
    class Helped(Block):
        def forward(self, x, context):
            return x + helper(self.mix(x, context))

    Compiled(store, Toy(Helped))()
    monkeypatch.setitem(globals(), "helper", lambda x: x * 3)
    job = Compiled(store, Toy(Helped), freeze_after_warmup=True, verify=False)()
    assert (job.builds, job.compiled) == (1, True)
    assert "warms up afresh" in job.reasons


def test_a_change_that_the_key_cannot_see_never_gets_the_old_kernels(warm_store, monkeypatch):
    monkeypatch.setattr("torch.tanh", lambda x: x.sigmoid())
    job = Compiled(warm_store, verify=False)()
    assert job.builds == 1
    assert "leaves the known ones at sigmoid" in job.reasons


def test_the_store_is_the_variable_else_the_hosts_folder_else_the_cache_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("SHAPE_CACHE_DIR", str(tmp_path / "chosen"))
    assert store_folder(tmp_path / "host") == tmp_path / "chosen"
    monkeypatch.setenv("SHAPE_CACHE_DIR", "")
    assert store_folder(tmp_path / "host") == tmp_path / "host"
    assert "shape-cache" in store_folder().parts
