"""The node's status and the panel, in ComfyUI's real front end. Screenshots go to each test's temporary folder."""

import json
import re
import shutil
import urllib.parse

import pytest
from playwright.sync_api import expect
from support import ROOT
from support.page_graph import BATCHES, LOADER, NODE, PROMPT, SAMPLER, expect_building, expect_panel, open_graph, resize
from support.workflows import COMPILE, COMPILE_CONTROLNET, COMPILE_VAE, ONE_SIZE, compile_node, workflow

pytestmark = [pytest.mark.comfyui, pytest.mark.browser, pytest.mark.xdist_group("packed")]
COLD = "cold", "Not built yet", "The next job builds, unless a model of the same kind already has."
ON_DISK = "warm", "Ready", f"Built for 128x128, {BATCHES}, prompts of 8 tokens"
RESTORED = "warm", "Ready", "Last job · compiled, restored from disk"
MARKUP = "wan<img src=x onerror=alert(1)><b>bold"


@pytest.fixture(scope="module", params=[{}, {"vue": True, "theme": "light"}], ids=["classic", "vue"])
def look(request):
    """Its scope puts the tests of one look together, so that they share a page."""
    return request.param


def test_from_a_build_that_is_waited_for_to_a_frozen_miss(stocked, visit, tmp_path):
    built, sizes = re.compile(r"compiled, after \d+ s of building$"), ["128x128", "192x144"]
    front = visit()
    open_graph(front, compiled=True)
    front.open_panel()
    resize(front, 192, 144)  # no other test's size, so that the compiler has work to do
    background = "node(id).widgets.find((item) => item.name === 'background').value = on"
    front.js(background, id=NODE, on=False)
    prompt_id = front.start()
    expect_building(front, "Building")
    front.page.screenshot(path=tmp_path / "building.png")
    stocked.history(prompt_id)
    front.js(background, id=NODE, on=True)
    expect_panel(front, "Ready", sizes, built)
    front.expect_status("warm", "Ready", built)
    expect(front.panel.locator(".sc-miss").first).to_contain_text(f"{sizes[1]} had no build.")

    builds = stocked.request("/probe/counts")["builds"]
    front.click_switch(NODE, "freeze_after_warmup")
    front.expect_status("frozen", "Frozen", built)
    for size, restored in (((128, 128), 1), ((192, 144), 0)):
        resize(front, *size)
        (run,) = stocked.request(f"/shape_cache/runs/{front.run()}")["runs"]
        assert (run["frozen"], run["compiled_calls"], run["restored"]) == (True, 12, restored)
    front.expect_status("frozen", "Frozen", "Last job · compiled, with no build")
    expect_panel(front, "Frozen", sizes, "compiled, with no build")

    resize(front, 1216, 832)
    front.run()
    front.expect_status("eager", "Not compiled", "Last job · not compiled: frozen, and 1216x832 has no build")
    expect(front.notes).to_have_text(["To build it, run it once with freeze off."])
    expect_panel(front, "Frozen", sizes, "not compiled: frozen, and 1216x832 has no build")
    assert stocked.request("/probe/counts")["builds"] == builds
    bars = front.panel.locator(".sc-bars > button")
    for index, kind in ((-4, "wait"), (-2, "compiled"), (-1, "eager")):
        expect(bars.nth(bars.count() + index).locator(f"[data-time={kind}]")).to_be_visible()
    front.page.screenshot(path=tmp_path / "frozen.png")
    front.panel.locator(".sc-region summary").first.click()
    expect(front.panel.locator(".sc-tree").first).to_contain_text(
        re.compile("Built for 1..x1.*The token count of x is 3952; it was built for .*Built for 1..x1")
    )
    front.page.screenshot(path=tmp_path / "tree.png")


def test_the_status_follows_the_settings_the_loader_and_the_open_workflow(stocked, visit):
    front = visit()
    open_graph(front, compiled=True)
    front.run()
    front.expect_status(*RESTORED)
    front.click_switch(NODE, "dynamic")
    front.expect_status(*COLD)
    front.click_switch(NODE, "dynamic")
    front.expect_status(*RESTORED)

    shown = "return node(id).widgets.filter((item) => node(id).isWidgetVisible(item)).length"
    assert front.js(shown, id=NODE) == 4 + 1
    front.status.get_by_label("Show or hide the advanced settings").click()
    assert front.js(shown, id=NODE) == 12 + 1
    front.page.wait_for_function("(id) => app.graph.getNodeById(id).widgets[4].y > 0", arg=NODE)
    front.type_number(NODE, "warmup_runs", 5)
    front.click_switch(NODE, "freeze_after_warmup")
    front.expect_status("warm", "Ready, freezes in 3 jobs", RESTORED[2])

    front.click_switch(LOADER, "unet_name")  # opens the list of files
    front.page.get_by_role("menuitem", name="flux.safetensors").click()
    front.expect_status(*COLD)
    open_graph(front, compiled=True, name="another, with the same ids")
    front.expect_status(*ON_DISK)


def test_a_node_that_is_off_unconnected_or_fed_by_a_primitive(stocked, visit):
    front = visit()
    open_graph(front, compiled=True)
    front.js(
        """const switched = LiteGraph.createNode("PrimitiveBoolean");
        app.graph.add(switched);
        switched.widgets[0].value = true;
        switched.connect(0, node(id), "freeze_after_warmup");""",
        id=NODE,
    )
    front.expect_status("frozen", "Frozen", ON_DISK[2])
    front.js("app.canvas.selectItems([node(id)])", id=NODE)
    front.page.get_by_test_id("bypass-button").click()
    front.expect_status("cold", "Off", "The node is bypassed or muted. Its builds are kept.")
    front.page.get_by_test_id("bypass-button").click()
    front.js("node(id).disconnectInput(0)", id=NODE)
    front.expect_status("cold", "Not connected", "Connect its input to a loader.")


def test_the_panel_and_the_report_are_fresh_after_a_change_of_tab(stocked, visit):
    front = visit()
    open_graph(front, compiled=True)
    front.run()
    front.open_panel()
    expect(front.panel.locator(".sc-summary").first).to_have_text("compiled, restored from disk")
    front.command("Comfy.NewBlankWorkflow")
    expect(front.status).to_have_count(0)
    front.page.locator(".workflows-tab-button").click()
    assert stocked.submit(workflow("wan", compile_node(dynamic=False), **ONE_SIZE)).compiled
    front.open_panel()
    expect(front.panel.locator(".sc-summary").first).to_have_text("compiled, with no build")
    front.page.locator(".workflow-tabs").get_by_text("lighthouse").click()
    expect(front.report).to_have_text("wan.safetensors · compiled, restored from disk")
    front.js("node(id).mode = 4", id=NODE)  # bypassed, as in order to compare
    front.run()
    expect(front.report).to_have_text("No Compile node was in the last job.")


def test_the_panel_shows_names_as_text_and_removes_after_a_confirmation(stocked, visit, tmp_path):
    models, (bucket,) = stocked.models / "diffusion_models", stocked.store.glob("*/*.safetensors")
    shutil.copy(models / "wan.safetensors", models / f"{MARKUP}.safetensors")
    damaged = bucket.with_stem(f"{MARKUP} build")
    damaged.write_bytes(b"")
    bucket.rename(tmp_path / "bucket")
    node = compile_node(dynamic=False, freeze_after_warmup=True, warmup_runs=0)
    assert stocked.submit(workflow(MARKUP, node, **ONE_SIZE)).eager
    (tmp_path / "bucket").rename(bucket)
    assert stocked.submit(workflow(MARKUP, node, **ONE_SIZE)).compiled

    front = visit()
    open_graph(front, compiled=True)
    front.status.get_by_label("Open or close the Shape Cache panel").click()
    card, dialog = front.panel.locator(".sc-model"), front.page.get_by_role("dialog")
    expect(card).to_contain_text(f"{MARKUP}.safetensors")
    expect(card).to_contain_text(re.compile(rf"1 build · \d+ kB.*Hash {bucket.parent.name}"))
    expect(card).to_contain_text(f"The stored build {MARKUP} build.safetensors is damaged")
    expect(card.locator(".sc-bucket")).to_contain_text(re.compile(r"served 24 block calls · built in \d"))
    front.panel.locator(".sc-bars > button").last.click()
    expect(front.panel.locator(".sc-run").first.get_by_text(f"{MARKUP} build")).to_be_visible()
    front.page.screenshot(path=tmp_path / "markup.png")

    card.get_by_label("Remove the build for").click()
    dialog.get_by_role("button", name="Cancel").click()
    expect(dialog).to_have_count(0)
    assert bucket.exists()
    card.get_by_label("Remove the build for").click()
    dialog.get_by_role("button", name="Delete").click()
    expect(card.locator(".sc-bucket")).to_have_count(0)
    assert not bucket.exists()
    front.expect_status(*COLD)

    card.get_by_label("Remove all builds").click()
    expect(dialog).to_contain_text(f"{MARKUP}.safetensors")
    expect(front.page.locator("img[src=x], .sc b")).to_have_count(0)
    dialog.get_by_role("button", name="Delete").click()
    expect(card).to_have_count(0)
    assert list(bucket.parent.iterdir()) == [damaged]  # a file under another name is not the store's


def test_from_the_search_to_a_frozen_miss_and_through_a_save(emptied, restock, visit, look):
    front = visit(**look)
    open_graph(front, compiled=False)
    front.open_panel()
    expect(front.panel).to_contain_text("Nothing is built yet. A model appears here after its first job")
    id = front.add_from_search("torch compile", (940, 120))
    front.wire(LOADER, id)
    front.wire(id, SAMPLER)
    front.click_switch(id, "dynamic")
    front.expect_status(*COLD)

    restock()
    front.run()
    front.expect_status(*RESTORED)
    front.click_switch(id, "freeze_after_warmup")
    front.expect_status("frozen", "Frozen", RESTORED[2])
    resize(front, 320, 192)
    front.run()
    missed = "not compiled: frozen, and 320x192 has no build"
    front.expect_status("eager", "Not compiled", f"Last job · {missed}")
    expect(front.page.locator(".sc-report")).to_have_text(f"wan.safetensors · {missed}")

    name = f"saved in {'vue' if look else 'classic'}"
    front.command("Comfy.SaveWorkflow")
    front.page.get_by_role("dialog").get_by_role("textbox").fill(name)
    front.page.keyboard.press("Enter")
    path = emptied.folder / "user" / "default" / "workflows" / f"{name}.json"
    emptied.wait_for(path.exists)
    _, queued = front.as_json()
    front.reload()
    front.expect_status("eager", "Not compiled", f"Last job · {missed}")
    assert front.as_json()[1] == queued
    (saved,) = (node for node in json.loads(path.read_text())["nodes"] if node["type"] == COMPILE)
    assert saved["widgets_values"] == [False, True, False, True, 1, "eager", 8, False, "blocks", "default", True, True]
    assert list(queued[id]["inputs"].values()) == [*saved["widgets_values"], [LOADER, 0]]
    assert not re.search("no build|Last job|shape_cache_", path.read_text() + json.dumps(queued))


def test_the_status_inside_a_subgraph_from_the_cache_and_after_a_reload(stocked, visit, look):
    front = visit(**look)
    open_graph(front, compiled=True)
    front.expect_status(*ON_DISK)
    front.js(
        """for (const id of fixed) node(id).widgets.find((item) => item.name.startsWith("control")).value = "fixed";
        app.graph.convertToSubgraph(new Set([node(inner)]));""",
        fixed=[PROMPT, SAMPLER],
        inner=NODE,
    )
    enter = "app.canvas.setGraph(app.rootGraph.nodes.find((node) => node.subgraph).subgraph)"
    front.js(enter)
    front.expect_status(*ON_DISK)  # the loader is outside
    (run,) = stocked.request(f"/shape_cache/runs/{front.run()}")["runs"]
    assert re.fullmatch(r"\d+:\d+", run["node_id"])
    front.expect_status(*RESTORED)

    assert stocked.refusal(f"/shape_cache/runs/{front.run()}")[0] == 404
    cached = "warm", "Ready", "ComfyUI had the last job cached. Before · compiled, restored from disk"
    front.expect_status(*cached)
    front.reload()
    front.js(enter)
    front.expect_status(*cached)


def test_a_problem_of_the_machine_and_a_lost_connection_say_what_to_do(emptied, visit):
    emptied.store.write_text("in the place of the folder")
    try:
        front = visit(theme="light")
        open_graph(front, compiled=True)
        front.open_panel()
        expect(front.panel.get_by_role("alert")).to_contain_text("This machine has a problem.")
        expect(front.panel.get_by_text("To fix it, set SHAPE_CACHE_DIR to a folder that you can")).to_be_visible()
    finally:
        emptied.store.unlink()
    assert front.errors_of_the_pack() == []

    front.page.context.set_offline(True)
    front.panel.get_by_label("Refresh").click()
    lost = "ComfyUI does not answer. Check that it is running."
    expect(front.panel.get_by_role("alert")).to_contain_text(lost)
    front.expect_status("unknown", "Unknown", lost)
    front.page.context.set_offline(False)
    front.panel.get_by_label("Refresh").click()
    expect(front.panel).to_contain_text("Ready to build for cpu")
    expect(front.panel.get_by_role("alert")).to_have_count(0)
    front.expect_status(*COLD)
    front.errors = [error for error in front.errors if "ERR_INTERNET_DISCONNECTED" not in error]


def test_the_templates_open_as_their_api_twins_and_each_node_has_help(packed, visit, tmp_path):
    front = visit()
    for name in ("image", "video", "frozen serving"):
        front.command("Comfy.BrowseTemplates")
        card = front.page.get_by_test_id(f"template-workflow-Shape Cache {name}")
        expect(card.locator("img").first).not_to_have_js_property("naturalWidth", 0)
        front.page.screenshot(path=tmp_path / "templates.png")
        front.open_template(card)
        twin = json.loads((ROOT / "docs" / "workflows" / f"{name.replace(' ', '-')}.json").read_text())
        loader = "(file) => app.graph.getNodeById(1)?.widgets[0].value === file"
        front.page.wait_for_function(loader, arg=twin["1"]["inputs"]["unet_name"])
        expect(front.status).to_be_visible()
        defaults = {"max_graphs": 8, "size_oblivious": False, "scope": "blocks", "mode": "default", "verify": True}
        twin["2"]["inputs"] = (
            {"warmup_runs": 1, "on_miss": "eager", "background": True} | defaults | twin["2"]["inputs"]
        )
        queued = {id: {key: node[key] for key in ("class_type", "inputs")} for id, node in front.as_json()[1].items()}
        assert queued == twin

    front.js("app.canvas.selectItems([node(2)])")
    front.page.get_by_test_id("info-button").click()
    expect(front.page.get_by_role("heading", name="What the node says")).to_be_visible()
    front.errors = [error for error in front.errors if not error.endswith("/en.md")]  # it tries a translation first
    for id in (COMPILE, COMPILE_VAE, COMPILE_CONTROLNET, "ShapeCacheReport", "ShapeCacheWarmUp"):
        info = packed.request(f"/object_info/{id}")[id]
        folder = urllib.parse.quote(info["python_module"].split(".")[1])  # as the front end takes it
        assert packed.fetch(f"/extensions/{folder}/docs/{id}.md").decode().startswith(f"# {info['display_name']}\n")
