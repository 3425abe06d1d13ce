// Why a run's calls missed: the cause in the job's terms, what to do, and the tree of the graphs that were built.
import { el } from "./dom.js";
import { capital, count, sentence } from "./words.js";

const OUTCOMES = { eager: "ran uncompiled", built: "was built again", stopped: "stopped the job" };

export function missesOf(run, runKey, folds) {
  const groups = new Map(); // one cause mostly strikes every kind of block
  for (const miss of run.misses) {
    const key = JSON.stringify([miss.outcome, miss.cause, miss.advice]);
    groups.set(key, [...(groups.get(key) ?? []), miss]);
  }
  return [...groups.values()].map((misses) =>
    el(
      "div",
      { class: "sc-miss" },
      el("p", {}, el("strong", {}, sentence(misses[0].cause))),
      misses[0].advice && el("p", {}, misses[0].advice),
      misses.map((miss) => regionOf(miss, `${runKey} ${run.misses.indexOf(miss)}`, folds)),
    ),
  );
}

function regionOf(miss, key, folds) {
  const heading = `${miss.region} ${OUTCOMES[miss.outcome] ?? miss.outcome}`;
  const summary = miss.outcome === "eager" ? `${heading}, ${count(miss.calls, "call")}` : heading;
  if (!miss.tree && miss.detail === miss.cause) return el("p", { class: "sc-muted" }, summary);
  return folds.details(
    key,
    { class: "sc-region" },
    summary,
    miss.detail !== miss.cause && el("p", {}, sentence(miss.detail)),
    miss.tree && el("ul", { class: "sc-tree", "aria-label": "Where the builds differ" }, branch(miss.tree, true)),
  );
}

function branch({ operations, first, leaves, branches }, isRoot = false) {
  const length = count(operations, "operation");
  const shared = branches.length ? `The builds agree for ${length}, then part:` : `The builds have the same ${length}:`;
  const label = isRoot ? shared : [el("code", {}, first), operations > 1 && ` and ${operations - 1} more`];
  return el("li", {}, el("p", {}, label), el("ul", {}, leaves.map(leaf), branches.map((child) => branch(child))));
}

function leaf({ bucket_id, covers, why }) {
  if (!bucket_id) return el("li", { class: "sc-this" }, el("p", {}, covers ? `This job: ${covers}` : "This job"));
  return el("li", {}, el("p", {}, `Built for ${covers}`), why && el("p", { class: "sc-muted" }, capital(why)));
}
