// The panel's section on recent runs: a chart of their time, and for each what happened.
import { el } from "./dom.js";
import { missesOf } from "./panel_misses.js";
import { count, duration } from "./words.js";

const TIMES = { compiled: "compiled", mixed: "partly compiled", eager: "uncompiled", wait: "waiting" };
const BARS = 30;
const LISTED = 4;
const FIRST_STEP = "No job has run through a Compile node since ComfyUI started. Add “Compile (Shape Cache)” " +
  "between the model loader and the sampler, and press Run.";

/** `runs` are oldest first. `showOlder` fetches more, if there are any. */
export function runsSection(runs, folds, showOlder) {
  const heading = el("h3", {}, "Recent jobs");
  if (!runs.length) return [heading, el("p", {}, FIRST_STEP)];
  const rows = new Map(runs.toReversed().map((run) => [run, runRow(run, run === runs.at(-1), folds)]));
  const [latest, earlier] = [[...rows.values()].slice(0, LISTED), [...rows.values()].slice(LISTED)];
  const more = showOlder && el("button", { type: "button", class: "sc-button", onclick: showOlder }, "Show older jobs");
  const rest = earlier.length > 0 && folds.details("earlier", { class: "sc-item" }, "Earlier jobs", earlier, more);
  const reveal = (run) => {
    for (const [key, details] of [[keyOf(run), rows.get(run)], ["earlier", rest]]) {
      if (details && details.contains(rows.get(run))) {
        details.open = true;
        folds.open(key);
      }
    }
    rows.get(run).scrollIntoView({ block: "nearest" });
  };
  return [heading, chart(runs.slice(-BARS), reveal), latest, rest];
}

function keyOf(run) {
  return `run ${run.started_at} ${run.node_id}`;
}

/** The kinds of time that the run has spent, as [kind, seconds]. */
function timesOf(run) {
  return Object.keys(TIMES)
    .map((kind) => [kind, run[`${kind}_seconds`]])
    .filter(([, seconds]) => seconds > 0);
}

function timeWords(run) {
  const parts = timesOf(run).map(([kind, seconds]) => `${duration(seconds)} ${TIMES[kind]}`);
  return parts.join(", ");
}

function chart(runs, reveal) {
  const total = (run) => timesOf(run).reduce((sum, [, seconds]) => sum + seconds, 0);
  const top = Math.max(...runs.map(total), 0.001);
  const bar = (run) => {
    const label = `${run.sizes.join("; ") || run.architecture}: ${timeWords(run) || run.summary}`;
    const piece = ([kind, seconds]) => el("span", { "data-time": kind, style: `height: ${(100 * seconds) / top}%` });
    const attributes = { type: "button", title: label, "aria-label": label, onclick: () => reveal(run) };
    const shown = timesOf(run).filter(([, seconds]) => seconds > total(run) / 50); // each piece has a least height
    return el("button", attributes, shown.map(piece));
  };
  const kinds = Object.keys(TIMES).filter((kind) => kind !== "mixed" || runs.some((run) => run.mixed_seconds));
  const key = (kind) => el("span", {}, el("span", { class: "sc-dot", "data-time": kind }), TIMES[kind]);
  return el(
    "figure",
    { class: "sc-chart" },
    el("div", { class: "sc-axis sc-muted sc-small" }, duration(top)),
    el("div", { class: "sc-bars" }, runs.map(bar)),
    el("figcaption", { class: "sc-muted sc-small" }, kinds.map(key)),
  );
}

function runRow(run, isLatest, folds) {
  const ranWell = run.state === "finished" && run.compiled_calls;
  const state = run.eager_calls ? "eager" : ranWell ? "warm" : "cold";
  const when = new Date(run.started_at * 1000).toLocaleTimeString([], { hour: "2-digit", minute: "2-digit" });
  const calls = `${count(run.compiled_calls, "block call")} compiled, ${run.eager_calls.toLocaleString("en")} uncompiled`;
  const remarks = run.reasons.filter((reason) => !run.misses.some((miss) => reason.includes(miss.detail)));
  return folds.details(
    keyOf(run),
    { open: isLatest && run.misses.length > 0, class: "sc-item sc-run", "data-state": state },
    [
      el("span", { class: "sc-dot" }),
      el(
        "span",
        {},
        el("span", { class: "sc-summary" }, run.summary),
        el("span", { class: "sc-muted" }, [when, run.label ?? run.architecture, ...run.sizes].join(" · ")),
      ),
    ],
    el("p", { class: "sc-muted" }, [timeWords(run), calls].filter(Boolean).join(" · ")),
    !run.misses.some((miss) => miss.advice) && run.advice && el("p", {}, run.advice),
    missesOf(run, keyOf(run), folds),
    remarks.map((remark) => el("p", {}, remark)),
  );
}
