"""ComfyUI with its own defaults on a GPU: dynamic VRAM on an NVIDIA card, and 16 bits."""

import pytest
from support.versions import batch_like_1
from support.workflows import compile_node, lora, submit_checked, swap_pack, waiting_node, workflow

pytestmark = [pytest.mark.comfyui, pytest.mark.gpu]
NATIVE_SWAP = dict.fromkeys(("offload_img_emb", "offload_txt_emb", "use_non_blocking"), False)


@pytest.mark.parametrize(("flag", "bound"), [("--bf16-unet", 2e-2), ("--fp16-unet", 2e-3)])
def test_loras_and_quantised_weights_cost_no_build_and_a_restart_restores(install, flag, bound):
    server = install()

    def job(model, *chain, **options):
        return submit_checked(server, workflow(model, waiting_node(), *chain, **options), bound)

    with server.running([flag]):
        jobs = [
            job("flux"),
            job("flux", lora("flux"), batch=batch_like_1(2)),
            job("flux", lora("flux-other"), size=(512, 384)),
        ]
        quantised = server.submit(workflow("flux-quantised", waiting_node()))
    assert [(job.builds, job.compiled) for job in (*jobs, quantised)] == [(2, True), *[(0, True)] * 3]
    assert all(job.run["peak_vram_bytes"] > 2**20 for job in jobs)
    with server.running([flag]):
        again = job("flux-finetune", size=(320, 320))
    assert (again.builds, again.compiler_runs, again.run["restored"], again.compiled) == (0, 0, 2, True)


def test_the_worker_builds_and_tunes_for_the_gpu(install):
    node = compile_node(background=True, freeze_after_warmup=True)
    with install().running(["--bf16-unet"]) as server:
        assert submit_checked(server, workflow("flux", node, lora("flux")), 2e-2).eager
        server.wait_for_builds()
        job = submit_checked(server, workflow("flux", node, size=(512, 384)), 2e-2)
        assert (job.compiled, job.reasons, server.request("/probe/counts")["builds"]) == (True, "", 0)


@pytest.mark.parametrize(
    ("pack", "node", "setting", "others", "flags"),
    [
        ("ComfyUI-JITBlockSwap", "BlockSwap", "blocks_to_swap", {"pin_memory": True}, ["--disable-dynamic-vram"]),
        ("ComfyUI_NativeBlockSwap", "nativeWanVideoBlockSwap", "blocks_to_swap", NATIVE_SWAP, []),
        ("ComfyUI_UniBlockSwap", "UniBlockSwap", "num_blocks", {}, []),
    ],
    ids=["a wrapped forward", "blocks left in main memory", "a list of its own"],
)
def test_block_swap_stays_compiled_for_any_number_of_blocks(install, comfyui, pack, node, setting, others, flags):
    with install(peers=[swap_pack(comfyui, pack)]).running(["--fp16-unet", *flags]) as server:
        first, later = (
            submit_checked(server, workflow("wan", lora("wan"), (node, {setting: count, **others}), ours, **edit), 2e-3)
            for count, ours, edit in ((1, waiting_node(), {}), (2, compile_node(), {"size": (384, 256)}))
        )
    assert (first.compiled, later.compiled, later.builds) == (True, True, 0), (first.reasons, later.reasons)
