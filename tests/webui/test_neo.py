"""The extension in a real Forge Neo. The tests share one server and its builds, and run in order."""

import re
import urllib.error
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support import relative_error
from support.browser import chromium, find_chromium
from support.buckets import ids_in
from support.webui.servers import FROZEN, HIRES, ON, Neo, served

pytestmark = pytest.mark.webui
both_models = pytest.mark.parametrize("model", ["sdxl", "flux"])
# Neo's torch, 2.11, builds batch 1 apart. SDXL has guidance, and so a batch of 2 or more.
CFG = {"sdxl": {"cfg_scale": 5, "hr_cfg": 5}, "flux": {"cfg_scale": 1, "hr_cfg": 1}, "wan": {"cfg_scale": 1}}


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    return Neo.installed(tmp_path_factory.mktemp("neo"))


@pytest.fixture(scope="class")
def neo(install):
    with install.running():
        yield install


class TestFirstStart:
    @both_models
    def test_one_warm_up_covers_other_sizes_hires_fix_and_a_lora(self, neo, model):
        neo.load(f"{model}.safetensors")
        neo.request("/probe/attention/xformers")  # as most users have it
        first = neo.checked(FROZEN, **CFG[model])
        assert (first.eager, first.builds, "being built in the background" in first.reasons) == (True, 0, True)
        neo.wait_for_builds(first)
        for request in ({}, {"width": 128, "prompt": "a lighthouse, " * 90}, {"batch_size": 1 + (model == "sdxl")}):
            job = neo.checked(FROZEN, **CFG[model], **request)
            assert (served(job), job.run["frozen"], job.traces) == (True, True, 0)
        job = neo.checked(
            FROZEN, **CFG[model], **HIRES | {"hr_upscaler": neo.request("/sdapi/v1/upscalers")[-1]["name"]}
        )
        assert (served(job), job.run["sizes"]) == (True, ["64x64", "128x128"])
        for bits in ("Automatic (fp16 LoRA)", "Automatic"):
            neo.request("/sdapi/v1/options", {"forge_unet_storage_dtype": bits})
            plain, styled = (neo.checked(FROZEN, **CFG[model], prompt=f"a cat{it}") for it in ("", f"<lora:{model}:1>"))
            assert (served(plain), served(styled), relative_error(styled.latents, plain.latents) > 1e-3) == (True,) * 3
        assert neo.is_untouched()

    @both_models
    def test_another_attention_is_called_and_costs_no_build(self, neo, model):
        jobs = {}
        neo.load(f"{model}.safetensors")
        for name in ("flash", "doubled", "pytorch"):
            neo.request(f"/probe/attention/{name}")
            job = jobs[name] = neo.checked(FROZEN, **CFG[model])
            assert (served(job), job.traces, job.run["in_pieces"]) == (True, 0, False)
        assert relative_error(jobs["doubled"].latents, jobs["pytorch"].latents) > 1e-3

    def test_a_gguf_file_shares_the_builds(self, neo):
        neo.load("flux.gguf")
        plain, styled = (neo.checked(FROZEN, **CFG["flux"], prompt=f"a cat{it}") for it in ("", "<lora:flux:1>"))
        assert (served(plain), served(styled), plain.run["label"]) == (True, True, "flux.gguf")
        assert relative_error(styled.latents, plain.latents) > 1e-3

    def test_a_video_has_its_size_and_frames(self, neo):
        neo.load("wan.safetensors")
        waiting = {"override_settings": {"shape_cache_background": False}}
        first, later = (
            neo.checked(**CFG["wan"], **waiting, width=width, batch_size=n) for width, n in ((128, 5), (192, 9))
        )
        assert (first.compiled, first.builds, first.run["sizes"]) == (True, 1, ["128x64, 5 frames"])
        assert (served(later), later.run["sizes"]) == (True, ["192x64, 9 frames"])

    def test_a_failed_or_interrupted_generation_leaves_no_trace(self, neo):
        neo.load("sdxl.safetensors")
        with pytest.raises(urllib.error.HTTPError):
            neo.generate(ON, patch="failing between steps")
        assert neo.is_untouched()
        assert (neo.generate(ON, patch="interrupting").run["summary"], neo.is_untouched()) == ("cancelled", True)

    def test_where_neos_own_script_compiles_it_stays_off_and_says_so(self, neo):
        (script,) = (
            it for it in neo.request("/sdapi/v1/script-info") if "torch" in it["name"] and not it["is_img2img"]
        )
        _, disable, preset, *_ = script["args"][0]["choices"]
        # Neo's script compiles at the first call of the model, which the probe makes sure is never reached.
        job = neo.generate(ON, patch="skipping the model", scripts={script["name"]: {"args": [preset]}})
        assert (job.runs, "Shape Cache" in job.parameters) == ([], False)
        assert "Torch Compile has compiled this model. Set its preset to Disable" in neo.log
        assert served(neo.generate(ON, scripts={script["name"]: {"args": [disable]}}))


class TestAfterARestart:
    @both_models
    def test_a_frozen_generation_is_restored_with_no_trace(self, neo, model):
        neo.load(f"{model}.safetensors")
        job = neo.checked(FROZEN, **CFG[model], width=192)
        assert (served(job), job.run["frozen"], job.run["restored"] > 1, job.traces) == (True, True, True, 0)


@pytest.mark.browser
@pytest.mark.skipif(not find_chromium(), reason="NO CHROMIUM FOUND: the accordion was NOT tested")
@both_models
def test_the_page_tells_the_build_the_gain_and_the_time_saved(install, model, tmp_path):
    with install.running(SHAPE_CACHE_MEASURE="true", SHAPE_CACHE_DIR=str(tmp_path / "store")), chromium() as browser:
        install.load(f"{model}.safetensors")
        page = browser.new_page(viewport={"width": 1400, "height": 1400}, permissions=["clipboard-read"])
        page.goto(install.url)
        accordion, status = page.locator("#txt2img_shape_cache"), page.locator("#txt2img_shape_cache_status").first
        accordion.get_by_role("button", name="Shape Cache").click()
        accordion.get_by_label("Enable Shape Cache").check()
        page.locator("#txt2img_prompt textarea").fill("my secret lighthouse")
        for name, value in (("width", "64"), ("height", "64"), ("steps", "8")):
            page.locator(f"#txt2img_{name} input[type=number]").fill(value)
        page.locator("#txt2img_generate").click()
        expect(status).to_contain_text(re.compile(r"Last run: not compiled.*Nothing to do.*background: .* left", re.S))
        page.screenshot(path=tmp_path / "building.png", full_page=True)
        expect(status).to_contain_text("had no build yet, and has one now", timeout=300_000)  # with no click
        page.locator("#txt2img_generate").click()
        expect(status).to_contain_text(re.compile(r"Last run: .*compiled.*than uncompiled|as uncompiled"))
        expect(status).to_contain_text("Time saved so far: ")
        status.get_by_role("button", name="Copy a report").click()
        report = page.evaluate("navigator.clipboard.readText()")
        page.screenshot(path=tmp_path / "gain.png", full_page=True)
        assert ("Forge neo" in report, "64x64" in report, ids_in(tmp_path / "store") != []) == (True, True, True)
        assert ("secret" in report, f"{Path.home()}/" in report) == (False, False)
