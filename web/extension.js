// The entry point. ComfyUI loads every script in this folder, so the others only export.
import { app } from "../../scripts/app.js";
import { foldAdvanced } from "./advanced.js";
import { el } from "./dom.js";
import { feed } from "./feed.js";
import { PARTS } from "./graph.js";
import { addReport, addStatus, followFeed, refillReports } from "./node_widgets.js";
import { PANEL_ID, Panel } from "./panel.js";

const REPORTS = {
  ShapeCacheReport: "After a job, this says how it ran.",
  ShapeCacheWarmUp: "After the warm-up, this says which sizes are covered.",
};

app.registerExtension({
  name: "ShapeCache",

  init() {
    document.head.append(el("link", { rel: "stylesheet", href: new URL("style.css", import.meta.url).href }));
  },

  setup() {
    const panel = new Panel();
    app.extensionManager.registerSidebarTab({
      id: PANEL_ID,
      icon: "pi pi-bolt",
      title: "Shape Cache",
      tooltip: "Shape Cache",
      type: "custom",
      render: (parent) => panel.mount(parent),
      destroy: () => panel.unmount(),
    });
    feed.start();
    followFeed();
  },

  nodeCreated(node) {
    if (Object.hasOwn(PARTS, node.comfyClass)) {
      foldAdvanced(node);
      addStatus(node);
    } else if (Object.hasOwn(REPORTS, node.comfyClass)) {
      addReport(node, REPORTS[node.comfyClass]);
    }
  },

  onNodeOutputsUpdated: refillReports,

  afterConfigureGraph() {
    feed.refresh();
  },
});
