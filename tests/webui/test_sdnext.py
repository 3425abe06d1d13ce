"""The extension in a real SD.Next. The tests share one server and its builds, and run in order."""

import pytest
from playwright.sync_api import expect
from support import relative_error
from support.browser import chromium, find_chromium
from support.webui.servers import FROZEN, ON, SDNext, served

pytestmark = pytest.mark.webui
HIRES = {
    "enable_hr": True,
    "hr_force": True,
    "hr_resize_mode": 1,
    "hr_scale": 1.5,
    "hr_upscaler": "Latent Bilinear",
    "hr_second_pass_steps": 4,
}


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    return SDNext.installed(tmp_path_factory.mktemp("sdnext"))


@pytest.fixture(scope="class")
def sdnext(install):
    with install.running():
        yield install


class TestFirstStart:
    def test_one_warm_up_covers_other_sizes_hires_fix_and_a_lora(self, sdnext):
        first = sdnext.checked(FROZEN)
        assert (first.eager, first.builds, "being built in the background" in first.reasons) == (True, 0, True)
        sdnext.wait_for_builds(first)
        for request in ({}, {"width": 96, "batch_size": 3}, {"prompt": "a lighthouse, " * 40}):
            job = sdnext.checked(FROZEN, **request)
            # The middle block has the number 1 where the others have 1.0, which one trace finds to be the same.
            assert (served(job), job.run["frozen"], job.traces) == (True, True, not request)
        job = sdnext.checked(FROZEN, **HIRES)
        assert (served(job), job.latents.shape[-2:]) == (True, (12, 12))
        plain, styled = (sdnext.checked(FROZEN, prompt=f"a cat{lora}") for lora in ("", "<lora:style:1>"))
        assert (served(plain), served(styled), relative_error(styled.latents, plain.latents) > 1e-3) == (True,) * 3
        assert sdnext.is_untouched()

    def test_arguments_that_are_left_out_have_their_defaults(self, sdnext):
        job = sdnext.checked(ON)
        assert (served(job), "Shape Cache dynamic: True" in job.parameters) == (True, True)

    @pytest.mark.parametrize("how", ["interrupting", "skipping"])
    def test_after_an_interrupt_the_model_is_no_longer_routed(self, sdnext, how):
        log = sdnext.folder / "sdnext.log"
        before = log.read_text().count(", cancelled)")
        scripts = {"probe": {"args": [how]}, "shape cache": {"args": ON}}
        sdnext.request("/sdapi/v1/txt2img", {"width": 64, "height": 64, "steps": 4, "alwayson_scripts": scripts})
        assert (sdnext.is_untouched(), log.read_text().count(", cancelled)")) == (True, before + 1)

    def test_no_request_can_move_the_store(self, sdnext, tmp_path):
        wishes = {"shape_cache_folder": str(tmp_path)}
        sdnext.request("/sdapi/v1/options", wishes)
        assert served(sdnext.generate(ON, override_settings=wishes, override_settings_restore_afterwards=False))
        assert (sdnext.request("/sdapi/v1/options")["shape_cache_folder"], list(tmp_path.iterdir())) == ("", [])


class TestAfterARestart:
    def test_a_frozen_generation_is_restored_with_no_trace(self, sdnext):
        job = sdnext.checked(FROZEN, width=80)
        assert (served(job), job.run["frozen"], job.run["restored"] > 1, job.traces) == (True, True, True, 0)

    @pytest.mark.browser
    @pytest.mark.skipif(not find_chromium(), reason="NO CHROMIUM FOUND: the accordion was NOT tested")
    def test_in_the_browser(self, sdnext, tmp_path):
        with chromium() as browser:
            page = browser.new_page(viewport={"width": 1500, "height": 1400}, permissions=["clipboard-read"])
            page.goto(sdnext.url)
            accordion, status = page.locator("#txt2img_shape_cache"), page.locator("#txt2img_shape_cache_status").first
            page.locator("#splash").wait_for(state="attached")
            page.locator("#splash").wait_for(state="hidden", timeout=180_000)
            accordion.get_by_text("Shape Cache", exact=True).click()
            accordion.get_by_label("Enable Shape Cache").check()
            for name in ("width", "height"):
                page.locator(f"#txt2img_{name} input[type=number]").fill("64")
            page.locator("#txt2img_generate").click()
            expect(status).to_contain_text("Last run: compiled, with no build")
            status.get_by_role("button", name="Copy a report").click()
            page.screenshot(path=tmp_path / "accordion.png", full_page=True)
            assert "Job: compiled, with no build" in page.evaluate("navigator.clipboard.readText()")
