"""Real ComfyUI servers, for the tests of the nodes and of the page."""

import shutil
import warnings

import pytest

from .comfy_server import Server, write_checkpoints
from .hosts import find_comfyui
from .speed import choose_kernels
from .versions import BACKED
from .workflows import EDITING_TRACE, ONE_SIZE, submit_checked, waiting_node, workflow


@pytest.fixture(scope="session")
def comfyui():
    folder = find_comfyui()
    if folder is None:
        message = "NO COMFYUI FOUND: the node was NOT tested. Set COMFYUI_PATH to an install."
        warnings.warn(message, stacklevel=1)
        pytest.skip(message)
    return folder


@pytest.fixture(scope="session")
def kjnodes(comfyui):
    if not (comfyui / "custom_nodes" / "ComfyUI-KJNodes").is_dir():
        message = "NO KJNODES FOUND: its nodes were NOT tested. Put it in ComfyUI's custom_nodes."
        warnings.warn(message, stacklevel=1)
        pytest.skip(message)


@pytest.fixture(scope="session")
def install(comfyui, tmp_path_factory):
    """Makes a new install of the pack, with a store of its own, around the real ComfyUI."""
    models = write_checkpoints(comfyui, tmp_path_factory.mktemp("models"), flux_blocks=(2, 4))
    return lambda **options: Server(comfyui, tmp_path_factory.mktemp("comfy"), models, **options)


@pytest.fixture(scope="session")
def server(install):
    """One server for all tests that need no restart, so that they share its builds."""
    with install().running() as running:
        yield running


@pytest.fixture(autouse=True)
def _kernels_of_the_server(request):
    if "server" in request.fixturenames:
        choose_kernels(
            vectorised=bool(request.node.get_closest_marker("vectorised")), server=request.getfixturevalue("server")
        )


@pytest.fixture(scope="session")
def cold_jobs(server):
    """The first job of each model, which waits for its builds. After them both models are warm."""
    jobs = {}
    choose_kernels(vectorised=True, server=server)
    for model in ("flux", "wan"):
        jobs[model] = submit_checked(server, workflow(model, waiting_node(), **EDITING_TRACE[0]))
        if BACKED:
            assert submit_checked(server, workflow(model, waiting_node(), batch=2)).builds == jobs[model].builds
    return jobs


@pytest.fixture
def warm(server, cold_jobs):
    return server


@pytest.fixture(scope="session")
def packed(install, archive):
    """A server with the registry's archive, in a folder that is no Python name. Its tests may empty its store."""
    with install(pack_name="ComfyUI Shape-Cache v0.1", archive=archive).running() as running:
        yield running


@pytest.fixture
def emptied(packed):
    for model in packed.request("/shape_cache/models")["models"]:
        packed.request("/shape_cache/remove_model", {"model_hash": model["model_hash"]})
    shutil.rmtree(packed.store, ignore_errors=True)
    return packed


@pytest.fixture(scope="session")
def _stock(tmp_path_factory):
    return tmp_path_factory.mktemp("stock") / "store"


@pytest.fixture
def restock(emptied, _stock):
    """Puts on disk, as after a restart, Wan's one bucket for `ONE_SIZE` with `dynamic` off, which has had one job."""
    if not _stock.exists():
        assert submit_checked(emptied, workflow("wan", waiting_node(dynamic=False), **ONE_SIZE)).builds == 1
        shutil.copytree(emptied.store, _stock)
        emptied.request("/shape_cache/remove_model", {"model_hash": next(_stock.iterdir()).name})
    return lambda: shutil.copytree(_stock, emptied.store, dirs_exist_ok=True)


@pytest.fixture
def stocked(emptied, restock):
    restock()
    return emptied
