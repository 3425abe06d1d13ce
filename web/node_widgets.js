// The status box of each of the pack's nodes.
import { app } from "../../scripts/app.js";
import { copyReportButton } from "./bug_report.js";
import { el, fill, iconButton, progressBar } from "./dom.js";
import { feed } from "./feed.js";
import { PARTS, REPORT, WARM_UP, activeCompiles, described, hasSource, isOff, places } from "./graph.js";
import { listProblem } from "./list_check.js";
import { PANEL_ID } from "./panel.js";
import { nodeStatus, reportStatus, warmUpStatus } from "./status.js";

const HEIGHT = 140;
const REPORT_HEIGHT = 80;
const WIDTH = 320;
const views = new WeakMap();

export function addStatus(node) {
  const view = { title: el("strong"), line: el("div", { class: "sc-line" }), progress: el("div"), notes: el("div") };
  const kind = { [REPORT]: "sc-report", [WARM_UP]: "sc-warm-up" }[node.comfyClass] ?? "sc-compile";
  const buttons = kind === "sc-compile" && buttonsOf(node);
  const head = kind !== "sc-report" && el("div", { class: "sc-row" }, el("span", { class: "sc-dot" }), view.title, buttons);
  view.box = el("div", { class: `sc sc-status ${kind}` }, head, view.line, view.progress, view.notes);
  views.set(node, view);

  // It must stay the node's last widget: saved values are matched with widgets by position.
  // `options.serialize` keeps it out of the prompt, and `widget.serialize` out of the saved workflow.
  const options = { serialize: false, margin: 6, getMinHeight: () => (head ? HEIGHT : REPORT_HEIGHT) };
  node.addDOMWidget("shape_cache_status", "shape_cache", view.box, options).serialize = false;
  const [width, height] = node.computeSize();
  node.setSize([Math.max(width, WIDTH), height]);
  after(node, "onAdded", () => feed.refresh());
  for (const hook of ["onWidgetChanged", "onConnectionsChange"]) after(node, hook, () => feed.redraw());
}

export function followFeed() {
  feed.subscribe({ wanted: () => !places().next().done, update: showAll });
}

function buttonsOf(node) {
  const advanced = iconButton("sliders-h", "Show or hide the advanced settings", () => node.toggleAdvanced());
  advanced.classList.add("sc-classic-only");
  const panel = iconButton("chart-bar", "Open or close the Shape Cache panel", () =>
    app.extensionManager.command.execute(`Workspace.ToggleSidebarTab.${PANEL_ID}`),
  );
  return [advanced, copyReportButton(), panel];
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
  const data = feed.current;
  const all = [...places()].map((place) => [place, described(place)]);
  const startOf = ([, node]) => data?.nodes[node.id]?.run?.started_at ?? 0;
  // The uses of one subgraph share their nodes, so the use that ran last is shown last.
  for (const [place, node] of all.sort((one, other) => startOf(one) - startOf(other))) {
    const view = views.get(place.node);
    if (view) show(view, statusAt(place, node, data));
  }
}

function statusAt(place, node, data) {
  const type = place.node.comfyClass;
  if (isOff(place)) return { state: "cold", title: "Off", line: "The node is bypassed or muted. Its builds are kept." };
  if (PARTS[type] && !hasSource(place)) return { state: "cold", title: "Not connected", line: "Connect its input to a loader." };
  if (feed.error) return { state: "unknown", title: "Unknown", line: feed.error };
  if (!data) return { state: "unknown", title: "Asking the server", line: "" };
  if (type === WARM_UP) return warmUpStatus({ ...node, problem: listProblem(node.settings) }, activeCompiles(), data);
  return type === REPORT ? reportStatus(data) : nodeStatus(node, data);
}

function show(view, status) {
  const { state = "cold", title, line, progress, notes = [] } = status;
  if (view.shown === JSON.stringify(status)) return;
  view.shown = JSON.stringify(status);
  view.box.dataset.state = state;
  view.title.textContent = title;
  view.line.textContent = line;
  fill(view.progress, progress !== undefined && progressBar(progress));
  fill(view.notes, notes.map((note) => el("p", { class: "sc-note" }, note)));
}
