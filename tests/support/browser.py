"""ComfyUI's real front end in Chromium, driven with the mouse and the keyboard."""

import contextlib
import os
import shutil

from playwright.sync_api import TimeoutError as PlaywrightTimeout
from playwright.sync_api import expect, sync_playwright

from .workflows import COMPILE

_FLAGS = (
    *("--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",  # the front end would ask other hosts for news
)
_SETTINGS = {
    **{"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False, "Comfy.Graph.CanvasInfo": False},
    **{"Comfy.VersionCompatibility.DisableWarnings": True, "Comfy.Notification.ShowVersionUpdates": False},
    **{"Comfy.RightSidePanel.IsOpen": False, "LiteGraph.Canvas.MaximumFps": 15},
    "Comfy.NodeBadge.NodeSourceBadgeMode": "None",
}
# From a point on the graph to one on the page.
_ON_PAGE = """const onPage = (point) => {
  const [x, y] = app.canvas.ds.convertOffsetToCanvas(point), box = app.canvas.canvas.getBoundingClientRect();
  return [x + box.left, y + box.top];
};"""
_PATIENCE_MS = 60_000
expect.set_options(timeout=_PATIENCE_MS)


def find_chromium():
    """`CHROMIUM_PATH`, else one on the path. None if there is none."""
    names = [os.environ.get("CHROMIUM_PATH") or "chromium-headless-shell", "chromium", "chromium-browser"]
    names.append("google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        own_allocator = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        yield playwright.chromium.launch(executable_path=find_chromium(), args=_FLAGS, env=own_allocator)


class FrontEnd:
    def __init__(self, browser, server, *, vue=False, theme="dark"):
        self.server, self.vue, self.errors = server, vue, []
        server.request("/settings", {**_SETTINGS, "Comfy.VueNodes.Enabled": vue, "Comfy.ColorPalette": theme})
        self.page = browser.new_context(
            viewport={"width": 1500, "height": 900}, permissions=["clipboard-read"]
        ).new_page()
        self.page.set_default_timeout(_PATIENCE_MS)
        self.page.on("console", lambda message: message.type in ("error", "warning") and self._heard(message))
        self.page.on("pageerror", lambda error: self.errors.append(f"{error.message} {error.stack}"))
        self.open()
        self.status = self.page.locator(".sc-compile:visible")
        self.notes, self.report = self.status.locator(".sc-note"), self.page.locator(".sc-report")
        self.panel = self.page.locator(".sc-panel")

    def _heard(self, message):
        self.errors.append(f"{message.text} {message.location.get('url')}")

    def errors_of_the_pack(self):
        marks = ("shape_cache", "shape-cache", "shapecache", "shape%20cache")
        return [error for error in self.errors if any(mark in error.lower() for mark in marks)]

    def open(self):
        self.page.goto(self.server.url)
        self._wait_until_loaded()

    def reload(self):
        self.page.wait_for_timeout(700)  # the front end keeps its draft half a second after the last change
        self.page.reload()
        self._wait_until_loaded()

    def close_everything(self):
        """Leaves what a new page has: no side panel, and one blank workflow."""
        self.js(
            """const {workflow, sidebarTab, command} = app.extensionManager, open = [...workflow.openWorkflows];
            if (sidebarTab.activeSidebarTabId) sidebarTab.toggleSidebarTab(sidebarTab.activeSidebarTabId);
            await command.execute("Comfy.NewBlankWorkflow");
            for (const item of open) await workflow.closeWorkflow(item);"""
        )
        expect(self.page.locator(".sc-compile, .sc-panel")).to_have_count(0)

    def _wait_until_loaded(self):
        self.page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow")
        self.page.locator("#splash-loader").wait_for(state="hidden")

    def js(self, body, **values):
        """Runs a function body, in which `values` are variables and `node(id)` finds a node of the shown graph."""
        start = f"const {{{', '.join(values)}}} = values, node = (id) => app.canvas.graph.getNodeById(id);"
        return self.page.evaluate(f"async (values) => {{ {start} {_ON_PAGE} {body} }}", values)

    def load(self, prompt, places, name="lighthouse"):
        """Opens an API workflow, with its nodes at `places`. The front end gives it an id only when it is reopened."""
        self.js(
            """await app.loadApiJson(prompt, name);
            for (const [id, place] of Object.entries(places)) node(id).setPos(...place);
            const open = app.extensionManager.workflow.activeWorkflow;
            await app.loadGraphData({...app.graph.serialize(), id: crypto.randomUUID()}, true, false, open);
            Object.assign(app.canvas.ds, {scale: 1, offset: [0, 0]});
            app.canvas.setDirty(true, true);""",
            prompt=prompt,
            places=places,
            name=name,
        )

    def add_from_search(self, text, place):
        """Gives the new node's id."""
        search = self.page.get_by_role("dialog").get_by_role("combobox")  # a node's lists are comboboxes too
        for _ in range(5):  # on a busy machine the two clicks can come too far apart
            self.page.mouse.dblclick(*place)
            with contextlib.suppress(PlaywrightTimeout):
                search.wait_for(timeout=4000)
                break
        search.fill(text)
        self.page.get_by_test_id("result-item").filter(has_text="Compile (Shape Cache)").click()
        expect(self.page.get_by_role("dialog")).to_have_count(0)
        self.page.mouse.move(*place, steps=3)
        self.page.mouse.click(*place)  # the node follows the pointer until then
        self.page.wait_for_function("app.graph.nodes.every((node) => !node.flags.ghost)")
        return self.js("return String(app.graph.findNodesByType(type)[0].id)", type=COMPILE)

    def wire(self, source, target):
        """Drags from the first output of one node to the first input of another."""
        start, end = self.js(
            "return [onPage(node(source).getOutputPos(0)), onPage(node(target).getInputPos(0))]",
            source=source,
            target=target,
        )
        self.page.mouse.move(*start)
        self.page.mouse.down()
        self.page.mouse.move(*end, steps=6)
        self.page.mouse.up()
        self.page.wait_for_function(
            "([s, t]) => app.graph.getNodeById(t).getInputNode(0)?.id == s", arg=[source, target]
        )

    def click_switch(self, id, name):
        before = self.value(id, name)
        if self.vue:
            self.page.locator(f'[data-node-id="{id}"]').get_by_role("switch", name=name, exact=True).click()
        else:
            self.page.mouse.click(*self._middle_of(id, name))
        assert self.value(id, name) is not before

    def type_number(self, id, name, number):
        if self.vue:
            row = self.page.locator(f'[data-node-id="{id}"]').get_by_test_id("node-widget").filter(has_text=name)
            row.locator("input").click(force=True)
        else:
            self.page.mouse.click(*self._middle_of(id, name))
            expect(self.page.locator(".graphdialog input")).to_be_focused()
        self.page.keyboard.press("Control+a")
        self.page.keyboard.type(f"{number}\n")
        assert self.value(id, name) == number

    def _middle_of(self, id, name):
        return self.js(
            """const {pos, size, widgets} = node(id);
            return onPage([pos[0] + size[0] / 2, pos[1] + widgets.find((item) => item.name === name).y + 10]);""",
            id=id,
            name=name,
        )

    def value(self, id, name):
        return self.js("return node(id).widgets.find((item) => item.name === name).value", id=id, name=name)

    def start(self):
        """Presses Run, and gives the prompt's id."""
        with self.page.expect_response(lambda response: response.url.endswith("/prompt")) as answer:
            self.page.get_by_test_id("queue-button").click()
        return answer.value.json()["prompt_id"]

    def run(self):
        """Presses Run, and gives the prompt's id once it has succeeded."""
        id = self.start()
        assert self.server.history(id)["status"]["completed"]
        return id

    def command(self, name):
        """Starts it, and does not wait for the dialog that it may open."""
        self.js("app.extensionManager.command.execute(name)", name=name)

    def open_template(self, card):
        """Clicks its card. The dialog is closed before the load and again after it, so wait for both."""
        self.js(
            """const load = app.loadGraphData;
            window.templateLoaded = false;
            app.loadGraphData = async (...values) => {
              app.loadGraphData = load;
              await load.apply(app, values);
              setTimeout(() => (window.templateLoaded = true));
            };"""
        )
        card.click()
        self.page.wait_for_function("window.templateLoaded")
        expect(self.page.get_by_role("dialog")).to_have_count(0)

    def as_json(self):
        """The workflow as it would be saved, and as it would be queued."""
        both = self.js("return JSON.parse(JSON.stringify(await app.graphToPrompt()))")
        return both["workflow"], both["output"]

    def open_panel(self):
        if not self.panel.is_visible():
            self.page.locator(".shape-cache-tab-button").click()
        expect(self.panel).to_be_visible()

    def expect_status(self, state, title, line, of=None):
        """`of` is the box of another node than the Compile node."""
        box = self.status if of is None else of
        expect(box.locator(".sc-line")).to_have_text(line)
        expect(box.locator("strong")).to_have_text(title)
        expect(box).to_have_attribute("data-state", state)
