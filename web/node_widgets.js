// The status box of a Compile node, and the text of a Report or Warm-up node.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { el, fill, iconButton, progressBar } from "./dom.js";
import { feed } from "./feed.js";
import { PARTS, compilePlaces, executionId, hasSource, isOff, loaderFile, valueOf } from "./graph.js";
import { PANEL_ID } from "./panel.js";
import { nodeStatus } from "./status.js";

const HEIGHT = 80;
const WIDTH = 300;
const views = new WeakMap();
const reports = new WeakMap();

export function addStatus(node) {
  const view = { title: el("strong"), line: el("div", { class: "sc-line" }), progress: el("div") };
  const advanced = iconButton("sliders-h", "Show or hide the advanced settings", () => node.toggleAdvanced());
  advanced.classList.add("sc-classic-only");
  const panel = iconButton("chart-bar", "Open or close the Shape Cache panel", () =>
    app.extensionManager.command.execute(`Workspace.ToggleSidebarTab.${PANEL_ID}`),
  );
  const head = el("div", { class: "sc-row" }, el("span", { class: "sc-dot" }), view.title, advanced, panel);
  view.box = el("div", { class: "sc sc-status" }, head, view.line, view.progress);
  views.set(node, view);
  addBox(node, "shape_cache_status", view.box);
  after(node, "onAdded", () => feed.refresh());
  for (const hook of ["onWidgetChanged", "onConnectionsChange"]) after(node, hook, () => setTimeout(showAll));
}

export function addReport(node, placeholder) {
  const box = el("div", { class: "sc sc-status sc-report" }, placeholder);
  addBox(node, "shape_cache_report", box);
  reports.set(node, box);
  after(node, "onExecuted", (output) => fill(box, output?.text));
}

/** After a change of tab the nodes are new, and the front end hands over their outputs without `onExecuted`. */
export function refillReports(outputs) {
  for (const graph of [app.rootGraph, ...app.rootGraph.subgraphs.values()]) {
    for (const node of graph.nodes.filter((node) => reports.has(node))) {
      const text = outputs[graph.isRootGraph ? node.id : `${graph.id}:${node.id}`]?.text;
      if (text) fill(reports.get(node), text);
    }
  }
}

export function followFeed() {
  feed.subscribe({ wanted: () => !compilePlaces().next().done, update: showAll });
  api.addEventListener("graphChanged", showAll);
  // A Vue node tells of no change to a widget, and `graphChanged` is looked for before the click that makes it.
  for (const event of ["click", "keyup"]) document.addEventListener(event, () => setTimeout(showAll), true);
}

/** It must stay the node's last widget: saved values are matched with widgets by position. */
function addBox(node, name, box) {
  const options = { serialize: false, margin: 6, getMinHeight: () => HEIGHT, getMaxHeight: () => HEIGHT };
  // `options.serialize` keeps it out of the prompt, and `widget.serialize` out of the saved workflow.
  node.addDOMWidget(name, "shape_cache", box, options).serialize = false;
  const [width, height] = node.computeSize();
  node.setSize([Math.max(width, WIDTH), height]);
}

function after(node, hook, listener) {
  const earlier = node[hook];
  node[hook] = function (...given) {
    const result = earlier?.apply(this, given);
    listener(...given);
    return result;
  };
}

function showAll() {
  const nodes = feed.data?.workflow === app.rootGraph.id ? feed.data.nodes : {};
  const startOf = (place) => nodes[executionId(place)]?.run?.started_at ?? 0;
  // The uses of one subgraph share their nodes, so the use that ran last is shown last.
  for (const place of [...compilePlaces()].sort((one, other) => startOf(one) - startOf(other))) {
    const view = views.get(place.node);
    if (view) show(view, statusAt(place, nodes[executionId(place)]));
  }
}

function statusAt(place, last) {
  if (isOff(place)) return { state: "cold", title: "Off", line: "The node is bypassed or muted. Its builds are kept." };
  if (!hasSource(place)) return { state: "cold", title: "Not connected", line: "Connect its input to a loader." };
  if (feed.error) return { state: "unknown", title: "Unknown", line: feed.error };
  if (!feed.data) return { state: "unknown", title: "Asking the server", line: "" };
  const settings = Object.fromEntries(place.node.widgets.map(({ name }) => [name, valueOf(place, name)]));
  return nodeStatus({ part: PARTS[place.node.comfyClass], file: loaderFile(place), settings }, last, feed.data);
}

function show(view, status) {
  const { state, title, line, progress } = status;
  if (view.shown === JSON.stringify(status)) return;
  view.shown = JSON.stringify(status);
  view.box.dataset.state = state;
  view.title.textContent = title;
  view.line.textContent = view.line.title = line;
  fill(view.progress, progress !== undefined && progressBar(progress));
}
