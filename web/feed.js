// What the server knows, kept fresh for the nodes and the panel.
//
// It asks and is not told: a cached node sends no event, and a page that was just loaded has missed them all. It asks
// only while something shows the answer, and repeatedly only while ComfyUI has a job or a build, or does not answer.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { call } from "./server.js";

const POLL_MS = 500;
const RETRY_MS = 5000;

class Feed {
  /** Null until the first answer. `version` rises whenever the models were fetched anew. */
  data = null;
  error = null;
  #listeners = new Set();
  #asking = false;
  #stale = true;
  #progress = "";
  #timer = null;

  start() {
    for (const event of ["status", "reconnected"]) api.addEventListener(event, () => this.refresh());
    document.addEventListener("visibilitychange", () => this.refresh());
    window.addEventListener("focus", () => this.refresh());
    api.addEventListener("graphChanged", () => this.redraw());
    // A Vue node tells of no change to a widget, and `graphChanged` is looked for before the click that makes it.
    for (const event of ["click", "keyup"]) document.addEventListener(event, () => this.redraw(), true);
  }

  /** The data, without what it has on the nodes of a workflow that is no longer the open one. */
  get current() {
    return this.data?.workflow === app.rootGraph.id ? this.data : this.data && { ...this.data, nodes: {}, warm_ups: {} };
  }

  /** The workflow may have changed. */
  redraw() {
    setTimeout(() => this.#listeners.forEach((listener) => listener.wanted() && listener.update()));
  }

  /** `listener` has `wanted()` and `update()`. Gives the function that ends the subscription. */
  subscribe(listener) {
    this.#listeners.add(listener);
    this.refresh();
    return () => this.#listeners.delete(listener);
  }

  refresh() {
    this.#stale = true;
    this.#schedule(0);
  }

  #schedule(delay) {
    if (this.#asking) return;
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#poll(), delay);
  }

  async #poll() {
    if (document.hidden || ![...this.#listeners].some((listener) => listener.wanted())) return;
    this.#asking = true;
    try {
      this.data = await this.#ask();
      this.error = null;
    } catch (error) {
      this.error = error.message;
    }
    this.#asking = false;
    const isBusy = this.data?.busy || this.data?.background.length;
    if (this.#stale || this.error || isBusy) this.#schedule(this.error && !this.#stale ? RETRY_MS : POLL_MS);
    for (const listener of this.#listeners) listener.update();
  }

  async #ask() {
    const [stale, workflow] = [this.#stale || this.error, app.rootGraph.id];
    this.#stale = false;
    const live = await call(`nodes?workflow_id=${encodeURIComponent(workflow)}`);
    const progress = JSON.stringify([
      live.running.map((run) => [run.started_at, run.built, run.restored]),
      live.background.map((build) => [build.model_hash, build.number]),
    ]);
    const same = !stale && progress === this.#progress;
    const listing = same ? {} : { ...(await call("models")), version: (this.data?.version ?? 0) + 1 };
    this.#progress = progress;
    return { ...this.data, ...live, ...listing, workflow };
  }
}

export const feed = new Feed();
