"""What the nodes and the panel say holds through change, cancel, removal and restart."""

import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support.page_graph import BATCHES, NODE, PROMPT, expect_building, expect_panel, open_graph

pytestmark = [pytest.mark.comfyui, pytest.mark.browser, pytest.mark.xdist_group("packed")]
GAIN, SAVED = "(as|than) uncompiled", re.compile("^Time saved so far: ")
WARM_UP = "7"


def test_the_warm_up_node_follows_its_list_a_cancel_and_a_removal(stocked, visit, tmp_path):
    front, inputs = visit(), {"model": [NODE, 0], "positive": [PROMPT, 0], "sizes": "128x128"}
    open_graph(front, compiled=True, more={WARM_UP: ("ShapeCacheWarmUp", inputs)})
    box = front.page.locator(".sc-warm-up")

    def set_widget(id, name, value):
        front.js("node(id).widgets.find((item) => item.name === name).value = value", id=id, name=name, value=value)
        front.page.keyboard.press("Shift")

    def expect_stale(title, why):
        front.expect_status("cold", title, f"{why} Press Run to warm it up.", of=box)

    expect_stale("Not warmed up yet", "It has not run since ComfyUI started.")
    front.run()
    front.expect_status("warm", "1 of 1 covered", "128x128: covered", of=box)
    front.click_switch(NODE, "dynamic")
    expect_stale("No longer covered", "The model or its Compile node has changed.")
    front.click_switch(NODE, "dynamic")

    set_widget(WARM_UP, "sizes", "32Ox256")
    front.expect_status(
        "eager", "The list cannot be read", re.compile("^In sizes, '32Ox256' on line 1 is no size"), of=box
    )
    front.page.screenshot(path=tmp_path / "typo.png")

    set_widget(WARM_UP, "sizes", "128x128, 64x48")
    expect_stale("Not warmed up yet", "The list has changed.")
    set_widget(NODE, "max_graphs", 1)
    front.run()
    front.expect_status("eager", "1 of 2 covered", re.compile("^64x48: NOT covered: .*max_graphs"), of=box)
    front.page.screenshot(path=tmp_path / "uncovered.png")

    set_widget(WARM_UP, "sizes", "128x128, 112x176, 112x192, 112x208")
    set_widget(NODE, "max_graphs", 8)
    prompt_id = front.start()
    front.expect_status("building", re.compile("Warming up, [2-4] of 4"), re.compile("^112x"), of=box)
    front.command("Comfy.Interrupt")
    stocked.history(prompt_id)
    front.expect_status(
        "eager", "Cancelled", re.compile(r"^It stopped at 112x\d+, \d of 4\. What was built is kept"), of=box
    )
    expect(front.status).to_contain_text("Last job · cancelled")

    set_widget(WARM_UP, "sizes", "128x128")
    front.run()
    front.expect_status("warm", "1 of 1 covered", "128x128: covered", of=box)
    front.open_panel()
    front.panel.get_by_label("Remove all builds").click()
    front.page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect_stale("No longer covered", "A build that it used is gone.")


def test_a_new_user_reads_the_build_the_gain_and_the_time_saved_also_after_a_restart(install, archive, visit, tmp_path):
    server, built_for = install(archive=archive), f"Built for 128x128, {BATCHES}, prompts of 8 tokens"
    with server.running(SHAPE_CACHE_MEASURE="true"):
        front = visit(server, vue=True, theme="light")
        open_graph(front, compiled=True)
        front.open_panel()
        front.run()
        expect_building(front, "in the background")
        waiting = "Last job · not compiled: it is being built in the background"
        expect(front.notes).to_have_text([waiting, "Nothing to do: jobs are compiled once the build is done."])
        front.page.screenshot(path=tmp_path / "building.png")

        server.wait_for_builds()
        done = "not compiled: it had no build yet, and has one now"
        front.expect_status("warm", "Ready", built_for)
        expect(front.notes).to_have_text(
            [f"Last job · {done}", "Its speed is measured during the first compiled jobs."]
        )
        expect_panel(front, "Ready", ["128x128"], done)
        expect(front.report).to_have_text(f"wan.safetensors · {done}")

        front.click_switch(NODE, "freeze_after_warmup")
        (run,) = server.request(f"/shape_cache/runs/{front.run()}")["runs"]
        assert re.search(f"^compiled, restored from disk; .*{GAIN}", run["summary"])
        front.expect_status("frozen", "Frozen", f"Last job · {run['summary']}")
        expect(front.notes).to_have_text([SAVED])
        expect(front.report).to_have_text(f"wan.safetensors · {run['summary']}")
        expect(front.panel.locator(".sc-speed")).to_contain_text(f"{run['gain']} at 128x128", ignore_case=True)
        front.status.get_by_label("Copy a report").click()
        expect(front.page.get_by_text("The report is copied")).to_be_visible()
        report = front.js("return navigator.clipboard.readText()")
        assert ("ComfyUI 0." in report, run["summary"] in report, f"{Path.home()}/" in report) == (True, True, False)
        front.page.screenshot(path=tmp_path / "gain.png")
        front.page.wait_for_timeout(700)  # for the front end's draft
        front.page.goto("about:blank")

    shutil.copytree(server.pack, server.pack.with_name("shape-cache (1)"))
    with server.running(SHAPE_CACHE_MEASURE="true"):
        front.open()
        front.expect_status("frozen", "Frozen", built_for)
        expect(front.notes).to_have_text([f"Last measured for wan.safetensors at 128x128: {run['gain']}.", SAVED])
        expect(front.report).to_have_text("After a job, this says how it ran.")
        front.open_panel()
        expect(front.panel.locator(".sc-model .sc-chip")).to_have_text("Frozen")
        expect(front.panel).to_contain_text(re.compile("installed more than once, as shape-cache.* and shape-cache"))
        front.run()
        expect(front.panel.locator(".sc-summary")).to_contain_text(["compiled"])
        front.page.screenshot(path=tmp_path / "restarted.png")
        front.page.goto("about:blank")
