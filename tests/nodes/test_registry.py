"""The archive that the registry would serve."""

import json
import re
import zipfile

import pytest
from support import ROOT
from support.packing import comfy
from support.workflows import ONE_SIZE, compile_node, workflow

import shape_cache

pytestmark = pytest.mark.xdist_group("packed")
# What the registry's scanner reports to its reviewers.
FLAGGED = re.compile(
    r"os\.environ|getenv|subprocess|os\.system|multiprocessing|(?<!\.)\beval\(|\bexec\(|exec_module|__import__|import_module"
    r"|_load_library|PyCodeCache|import pickle|\bctypes\.|\bsocket\.|urllib|requests\.|\.bind\(|innerHTML|\bfetch\("
)


def test_the_archive_has_what_users_need_and_nothing_of_the_developers(archive):
    names = zipfile.ZipFile(archive).namelist()
    assert {name.split("/")[0] for name in names} == {
        *("__init__.py", "command.py", "doctor.py", "pyproject.toml", "requirements.txt", "LICENSE", "README.md"),
        *("nodes", "shape_cache", "web", "example_workflows", "docs", "CHANGELOG.md"),
    }
    sources = [path for folder in ("nodes", "shape_cache", "web") for path in (ROOT / folder).rglob("*.*")]
    assert {path.relative_to(ROOT).as_posix() for path in sources if path.suffix != ".pyc"} <= set(names)


def test_comfy_cli_reads_the_registrys_fields_and_validates_the_pack(archive, capsys):
    from comfy_cli.registry.config_parser import extract_node_configuration

    config = extract_node_configuration(str(ROOT / "pyproject.toml"))
    assert "Warning" not in capsys.readouterr().out
    assert (config.project.version, config.project.supported_comfyui_version) == (shape_cache.__version__, ">=0.33.0")
    assert (config.tool_comfy.publisher_id, config.tool_comfy.display_name) == ("shape-cache", "Shape Cache")
    assert {config.project.license.file, config.tool_comfy.icon} <= set(zipfile.ZipFile(archive).namelist())
    assert "All validation checks passed" in comfy(archive.parent, "node", "validate")


def test_the_page_for_reviewers_lists_every_file_that_the_scanner_would_flag(archive):
    with zipfile.ZipFile(archive) as files:
        code = {name: files.read(name).decode() for name in files.namelist() if name.endswith((".py", ".js"))}
    listed = re.findall(
        r"^\| `([\w/]+\.(?:py|js))`", (ROOT / "docs" / "reference" / "registry.md").read_text(), re.MULTILINE
    )
    assert sorted(name for name, text in code.items() if FLAGGED.search(text)) == sorted(listed)
    assert [name for name, text in code.items() if re.search("os.environ|subprocess", text)] == [
        "shape_cache/util/process.py"
    ]


@pytest.mark.comfyui
def test_the_unpacked_archive_runs_a_workflow_through_comfy_run(stocked, tmp_path):
    nodes = workflow("wan", compile_node(dynamic=False), **ONE_SIZE)
    nodes.add("report", "ShapeCacheReport", source=["sampler", 0])
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "job.json").write_text(json.dumps(nodes))
    comfy(tmp_path / "work", "run", "--workflow", "job.json", "--wait", "--host", "127.0.0.1", "--port", stocked.port)
    (history,) = stocked.request("/history?max_items=1").values()
    assert history["prompt"][2]["sampler"]["inputs"]["seed"] == nodes["sampler"]["inputs"]["seed"]
    (run,) = history["outputs"]["report"]["shape_cache"]
    assert (run["state"], run["compiled_calls"], run["eager_calls"]) == ("finished", 12, 0)
    assert "pyproject.toml" not in stocked.log
