// The sidebar panel: it fetches what only it shows, and draws a section again when that section's data has changed.
import { app } from "../../scripts/app.js";
import { copyReportButton } from "./bug_report.js";
import { Folds, el, fill, iconButton, progressBar } from "./dom.js";
import { feed } from "./feed.js";
import { activeCompiles } from "./graph.js";
import { doctorSection } from "./panel_doctor.js";
import { modelsSection } from "./panel_models.js";
import { runsSection } from "./panel_runs.js";
import { call } from "./server.js";
import { buildStatus, modelStanding, nodeStatus, runStatus } from "./status.js";

export const PANEL_ID = "shape-cache";
const FIRST_RUNS = 30;
const ALL_RUNS = 200;

export class Panel {
  #folds = new Folds();
  #sections = Object.fromEntries(
    ["error", "now", "runs", "models", "doctor"].map((name) => [name, el("section", { "data-section": name })]),
  );
  #drawn = {};
  #root = el(
    "div",
    { class: "sc sc-panel" },
    el(
      "header",
      { class: "sc-row" },
      el("h2", {}, "Shape Cache"),
      copyReportButton(),
      iconButton("refresh", "Refresh", () => this.#reload()),
    ),
    el("div", { class: "sc-scroll" }, Object.values(this.#sections)),
  );
  #unsubscribe = null;
  #version = null;
  #wantedRuns = FIRST_RUNS;
  #answers = { runs: {}, doctor: {} }; // each has `value` or `error`, once it has come

  /** The front end calls this again whenever it draws the sidebar, and changes tabs with no call of `unmount`. */
  mount(parent) {
    if (this.#root.parentElement === parent) return;
    this.unmount();
    parent.style.height = "100%";
    parent.replaceChildren(this.#root);
    this.#unsubscribe = feed.subscribe({ wanted: () => this.#root.isConnected, update: () => this.#update() });
    this.#ask("doctor", "doctor");
    this.#draw();
  }

  unmount() {
    this.#unsubscribe?.();
    this.#unsubscribe = null;
    // The sidebar may hand the same parent to another pack's tab.
    this.#root.parentElement?.style.removeProperty("height");
    this.#root.remove();
  }

  #reload() {
    feed.refresh();
    this.#ask("doctor", "doctor");
  }

  #update() {
    if (!feed.error && feed.data && feed.data.version !== this.#version) {
      this.#version = feed.data.version;
      this.#ask("runs", `runs?last=${this.#wantedRuns}`);
      if (this.#answers.doctor.error) this.#ask("doctor", "doctor");
    }
    this.#draw();
  }

  async #ask(name, route) {
    const asked = (this.#answers[name] = { ...this.#answers[name] });
    const answer = await call(route).then(
      (value) => ({ value }),
      (error) => ({ error: error.message }),
    );
    if (this.#answers[name] !== asked) return; // a later question is under way
    this.#answers[name] = answer;
    this.#draw();
  }

  #draw() {
    const { runs, doctor } = this.#answers;
    const error = feed.error ?? runs.error ?? doctor.error;
    const ended = runs.value?.runs.filter((run) => run.state !== "running");
    const hasOlder = runs.value?.runs.length === this.#wantedRuns && this.#wantedRuns < ALL_RUNS;
    const showOlder = () => {
      this.#wantedRuns = ALL_RUNS;
      feed.refresh();
    };
    const remove = (question, route, body) => this.#remove(question, route, body);
    const { running = [], background = [], models, store } = feed.data ?? {};
    const nameOf = (build) => models.find((model) => model.model_hash === build.model_hash)?.labels.at(-1);
    const now = [
      ...running.map((run) => [runStatus(run, feed.data), run.label ?? run.architecture]),
      ...background.map((build) => [buildStatus(build), nameOf(build)]),
    ];

    const statuses = models ? activeCompiles().map((node) => nodeStatus(node, feed.current)) : [];
    const cards = models?.map((model) => ({ ...model, standing: modelStanding(model, statuses) }));

    this.#section("error", [error, doctor.value?.ok], () => this.#warning(error, doctor.value));
    this.#section("now", [now, error], () => !error && now.map(runningBox));
    this.#section("runs", [ended, hasOlder], () => ended && runsSection(ended, this.#folds, hasOlder && showOlder));
    this.#section("models", [cards, store], () => cards && modelsSection(cards, store, this.#folds, remove));
    this.#section("doctor", doctor, () => !doctor.error && doctorSection(doctor.value, this.#folds));
  }

  #section(name, data, draw) {
    const text = JSON.stringify(data);
    if (this.#drawn[name] !== text) fill(this.#sections[name], draw());
    this.#drawn[name] = text;
  }

  #warning(error, doctor) {
    const button = (label, onclick) => el("button", { type: "button", class: "sc-button", onclick }, label);
    const box = (...content) => el("div", { class: "sc-problem", role: "alert" }, content);
    if (error) return box(el("p", {}, error), button("Try again", () => this.#reload()));
    const showFindings = () => this.#sections.doctor.scrollIntoView({ behavior: "smooth" });
    return doctor?.ok === false && box(el("p", {}, "This machine has a problem."), button("Show the fix", showFindings));
  }

  async #remove(question, route, body) {
    const { dialog, toast } = app.extensionManager;
    if (!(await dialog.confirm({ ...question, type: "delete" }))) return;
    try {
      await call(route, body);
    } catch (error) {
      toast.add({ severity: "error", summary: "Nothing was removed", detail: error.message, life: 8000 });
    }
    feed.refresh();
  }
}

function runningBox([{ state, title, line, progress }, name]) {
  return el(
    "div",
    { class: "sc-card", "data-state": state },
    el("div", { class: "sc-row" }, el("span", { class: "sc-dot" }), el("strong", {}, title)),
    el("p", { class: "sc-muted" }, name),
    el("p", {}, line),
    progress !== undefined && progressBar(progress),
  );
}
