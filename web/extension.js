// The entry point. ComfyUI loads every script in this folder, so the others only export.
import { app } from "../../scripts/app.js";
import { foldAdvanced } from "./advanced.js";
import { el } from "./dom.js";
import { feed } from "./feed.js";
import { PARTS, REPORT, WARM_UP } from "./graph.js";
import { addStatus, followFeed } from "./node_widgets.js";
import { PANEL_ID, Panel } from "./panel.js";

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
    const isCompile = Object.hasOwn(PARTS, node.comfyClass);
    if (isCompile) foldAdvanced(node);
    if (isCompile || [REPORT, WARM_UP].includes(node.comfyClass)) addStatus(node);
  },

  afterConfigureGraph() {
    feed.refresh();
  },
});
