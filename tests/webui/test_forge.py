"""The extension in a real Forge. The tests share one server and its builds, and run in order."""

import json
import os
import subprocess
import urllib.error

import pytest
from playwright.sync_api import expect
from support import relative_error
from support.browser import chromium, find_chromium
from support.buckets import ids_in
from support.webui.servers import FROZEN, HERE, HIRES, ON, Forge, served

pytestmark = pytest.mark.webui
REGIONS = 3  # the transformer block, and two widths of residual block
TUNED = "tuned <b>&.safetensors"


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    return Forge.installed(tmp_path_factory.mktemp("forge"))


@pytest.fixture(scope="class")
def forge(install):
    with install.running():
        yield install


def test_forges_flux_has_two_buckets_for_plain_fp8_and_gguf_layers(install, store):
    command = [install.python, HERE / "forge_flux.py", store]
    runs = json.loads(subprocess.check_output(command, cwd=install.home).splitlines()[-1])
    assert [(run["built"], run["compiled_calls"], run["reasons"]) for run in runs] == [
        (2, 4, []),
        (0, 4, []),
        (0, 4, []),
    ]
    assert [run["the long way"] for run in runs] == [2, 2, 2]
    assert max(run["error"] for run in runs) < 1e-4


class TestFirstStart:
    def test_it_is_off_by_default_and_stores_nothing(self, forge):
        job = forge.generate()
        assert (job.runs, "Shape Cache" in job.parameters, forge.store.exists()) == ([], False, False)

    def test_the_first_generation_runs_at_once_and_a_worker_builds_for_all_later_ones(self, forge):
        first = forge.checked()
        assert (first.eager, first.builds, "being built in the background" in first.reasons) == (True, 0, True)
        forge.wait_for_builds(first)
        assert len(ids_in(forge.store)) == REGIONS
        for request in ({}, {"width": 96, "batch_size": 3}, {"cfg_scale": 1}, {"prompt": "a lighthouse, " * 40}):
            job = forge.checked(**request)
            assert (served(job), job.traces) == (True, 0), job.runs
        assert forge.is_untouched()

    def test_hires_fix_and_several_batches_are_one_run_and_img2img_shares_the_buckets(self, forge):
        job = forge.checked(n_iter=2, **HIRES)
        assert (served(job), job.run["sizes"]) == (True, ["64x64", "96x96"])
        assert served(forge.checked(route="img2img", init_images=[job.image], denoising_strength=0.9))

    @pytest.mark.parametrize("bits", ["Automatic (fp16 LoRA)", "Automatic"], ids=["applied at each call", "merged"])
    def test_a_lora_comes_and_goes_with_the_prompt(self, forge, bits):
        forge.request("/sdapi/v1/options", {"forge_unet_storage_dtype": bits})
        loras = ["", "<lora:style:1>", "", "<lora:style:0.5>"]
        plain, full, again, half = jobs = [forge.checked(prompt=f"a lighthouse{lora}") for lora in loras]
        assert all(map(served, jobs)), jobs
        assert relative_error(again.latents, plain.latents) < 1e-4
        assert min(relative_error(half.latents, other.latents) for other in (plain, full)) > 1e-3

    def test_another_checkpoint_of_the_family_needs_no_build_and_the_old_one_is_freed(self, forge):
        base = forge.generate(ON)
        tuned = forge.checked(override_settings={"sd_model_checkpoint": TUNED})
        assert (served(tuned), tuned.run["label"], relative_error(tuned.latents, base.latents) > 1e-2) == (
            True,
            TUNED,
            True,
        )
        both = forge.generate(ON, **HIRES, hr_checkpoint_name=TUNED)
        assert (served(both), both.run["sizes"], forge.is_untouched()) == (True, ["64x64", "96x96"], True)
        assert relative_error(both.latents, forge.generate(**HIRES, hr_checkpoint_name=TUNED).latents) < 1e-4

    @pytest.mark.parametrize(
        ("patch", "reason"), [("wrapper", ""), ("attention", "attn2_output_patch"), ("norm", "group_norm_wrapper")]
    )
    def test_another_extensions_patch_is_applied(self, forge, patch, reason):
        never = {"override_settings": {"shape_cache_warmup_runs": 0}}  # so no piece is built
        plain, job = forge.generate(ON), forge.checked(FROZEN, patch=patch, **never)
        assert (relative_error(job.latents, plain.latents) > 1e-3, job.builds) == (True, 0)
        assert f"a patch runs inside it ({reason} from " in job.reasons if reason else served(job)
        assert job.run["compiled_calls"] > 0

    def test_an_adapter_is_applied_in_blocks_whose_method_is_kept_in_a_closure(self, forge):
        never = {"override_settings": {"shape_cache_warmup_runs": 0}}
        plain, job = forge.generate(ON), forge.checked(FROZEN, patch="closure", **never)
        assert (relative_error(job.latents, plain.latents) > 1e-3, job.builds) == (True, 0)

    def test_a_patch_on_the_class_of_attention_is_told_its_blocks_place(self, forge):
        never = {"override_settings": {"shape_cache_warmup_runs": 0}}
        plain, job = forge.generate(ON, patch="wrapper"), forge.checked(FROZEN, patch="place", **never)
        assert (relative_error(job.latents, plain.latents) > 1e-3, "a replaced attn1" in job.reasons) == (True, True)

    def test_only_a_regions_first_call_goes_the_long_way_and_its_norms_are_in_the_graph(self, forge):
        forge.generate(patch="counting")
        assert forge.request("/probe/calls") == {"the long way": 0, "GroupNorm": 30, "LayerNorm": 24}
        assert served(forge.generate(ON, patch="counting"))
        # Five group norms lie between the blocks, and there are two steps.
        assert forge.request("/probe/calls") == {"the long way": REGIONS, "GroupNorm": 10, "LayerNorm": 0}

    @pytest.mark.parametrize("owner", ["Forge's", "torch's"])
    @pytest.mark.parametrize(("norm", "blocks"), [("GroupNorm", 5), ("LayerNorm", 4)])
    def test_a_norms_forward_that_is_replaced_between_two_steps_takes_effect(self, forge, owner, norm, blocks):
        never = {"override_settings": {"shape_cache_warmup_runs": 0}}
        before = forge.generate(ON, patch="wrapper", steps=3)  # the last step alone changes too little
        job = forge.checked(FROZEN, patch=f"{owner} {norm}", steps=3, **never)
        assert (served(before), relative_error(job.latents, before.latents) > 1e-3) == (True, True)
        assert (job.builds, job.run["eager_calls"]) == (0, 2 * blocks)
        assert job.run["compiled_calls"] == before.run["compiled_calls"] - 2 * blocks

    def test_frozen_it_builds_nothing_and_its_settings_are_read_back_from_the_parameters(self, forge):
        never = {"override_settings": {"shape_cache_warmup_runs": 0}}
        job = forge.checked([True, False, True, True, True], **never)
        assert (job.eager, job.run["frozen"], "dynamic changed from on to off" in job.reasons) == (True, True, True)
        assert "Shape Cache: True, Shape Cache dynamic: False, Shape Cache unbacked: True, " in job.parameters
        pasting = {"hr_additional_modules": [], "styles": [], **never}  # Forge fails on reading these two
        again = forge.generate(infotext=job.parameters, **pasting)
        assert (again.run["settings"], len(ids_in(forge.store))) == (job.run["settings"], REGIONS)
        assert forge.generate(infotext=forge.generate().parameters, **pasting).runs == []

    def test_a_failed_or_interrupted_generation_leaves_no_trace(self, forge):
        for patch in ("failing", "failing between steps"):
            with pytest.raises(urllib.error.HTTPError):
                forge.generate(ON, patch=patch)
            assert (forge.is_untouched(), forge.generate().runs) == (True, [])
        run = forge.generate(ON, patch="interrupting").run
        assert (run["state"], run["summary"], forge.is_untouched()) == ("failed", "cancelled", True)

    def test_wrong_arguments_are_named_and_no_request_can_move_or_shrink_the_store(self, forge, tmp_path):
        for arguments, words in ((["yes"], "must be true or false, not 'yes'"), ([True, 2], "dynamic must be True or")):
            assert (forge.checked(arguments).runs, words in forge.log) == ([], True)
        wishes = {"shape_cache_folder": str(tmp_path), "shape_cache_max_size": "1 kB"}
        forge.request("/sdapi/v1/options", wishes)
        assert [forge.request("/sdapi/v1/options")[name] for name in wishes] == ["", ""]
        assert (
            str(tmp_path) in (forge.folder / "config.json").read_text(),
            "only on the Settings page" in forge.log,
        ) == (False, True)
        assert (served(forge.generate(ON, override_settings=wishes)), os.listdir(tmp_path)) == (True, [])


class TestAfterARestart:
    def test_an_old_torch_gets_one_message_and_generates_as_usual(self, forge):
        forge.request("/probe/torch/2.3.1+cu121")
        jobs = [forge.checked(), forge.checked()]
        forge.request("/probe/torch/restore")
        assert [(job.runs, "Shape Cache" in job.parameters) for job in jobs] == [([], False)] * 2
        assert forge.log.count("it needs torch 2.9 or newer, and this WebUI has 2.3.1+cu121") == 1

    def test_a_frozen_generation_is_restored_with_no_trace(self, forge):
        job = forge.checked(FROZEN, width=80)
        assert (served(job), job.run["frozen"], job.run["restored"], job.traces) == (True, True, REGIONS, 0)

    @pytest.mark.browser
    @pytest.mark.skipif(not find_chromium(), reason="NO CHROMIUM FOUND: the accordion was NOT tested")
    def test_in_the_browser(self, forge, tmp_path):
        with chromium() as browser:
            page = browser.new_page(viewport={"width": 1400, "height": 1300})
            page.goto(forge.url)
            accordion, status = page.locator("#txt2img_shape_cache"), page.locator("#txt2img_shape_cache_status").first
            accordion.get_by_role("button", name="Shape Cache").click()
            for label in ("Enable Shape Cache", "Freeze after warm-up"):
                accordion.get_by_label(label).check()
            for name, value in (("width", "64"), ("height", "64"), ("steps", "2")):  # the page resets earlier ones
                page.locator(f"#txt2img_{name} input[type=number]").fill(value)
            page.locator("#txt2img_generate").click()
            expect(page.locator("#html_info_txt2img").first).to_contain_text("Shape Cache freeze: True")
            expect(status).to_contain_text("Last run: compiled, with no build")
            expect(status).to_contain_text("64x64 · frozen · ")
            status.get_by_text(f"{REGIONS} builds").click()
            expect(status).to_contain_text(TUNED)
            expect(status.get_by_role("cell", name="any size, any batch")).to_have_count(REGIONS)
            page.screenshot(path=tmp_path / "accordion.png", full_page=True)

            accordion.get_by_label("Enable Shape Cache").uncheck()
            page.locator("#txt2img_tools #paste").click()
            expect(accordion.get_by_label("Enable Shape Cache")).to_be_checked()

            page.get_by_role("tab", name="Settings", exact=True).click()
            page.locator("#settings").get_by_role("tab", name="Shape Cache").click()
            page.locator("#setting_shape_cache_folder").get_by_role("textbox").fill(f'"{tmp_path / "elsewhere"}"')
            page.locator("#setting_shape_cache_max_size").get_by_role("textbox").fill("12")
            page.locator("#settings_submit").click()
            expect(page.locator("#settings_result").first).to_contain_text("shape_cache_folder")
            page.screenshot(path=tmp_path / "settings.png")
            job = forge.generate(FROZEN, override_settings={"shape_cache_warmup_runs": 0})
            assert (job.eager, "The size limit must be a size with its unit" in job.reasons) == (True, True)

            page.get_by_role("tab", name="Img2img").first.click()
            accordion = page.locator("#img2img_shape_cache")
            accordion.get_by_role("button", name="Shape Cache").click()
            accordion.get_by_role("button", name="Refresh the status").click()
            expect(accordion).to_contain_text(f"No build is stored in {tmp_path / 'elsewhere'} yet.")

    def test_a_block_with_another_extensions_patch_is_built_in_pieces(self, forge):
        assert forge.checked(patch="attention").run["in_pieces"]
        assert forge.wait_for(lambda: forge.checked(patch="attention").compiled)
