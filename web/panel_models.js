// The panel's section on models and their buckets.
import { el, iconButton } from "./dom.js";
import { bytes, capital, count, duration, policyWords } from "./words.js";

const OPEN_MODELS = 3;
const PART_WORDS = { vae: "VAE", control_net: "ControlNet" };

/** Each model has its `standing`. `remove(question, route, body)` asks before it calls the route. */
export function modelsSection(models, store, folds, remove) {
  const total = models.reduce((sum, model) => sum + model.bytes, 0);
  return [
    el("h3", {}, "Models"),
    models.length
      ? models.map((model, index) => modelCard(model, index < OPEN_MODELS, folds, remove))
      : el("p", {}, "Nothing is built yet. A model appears here after its first job through a Compile node."),
    el("p", { class: "sc-muted sc-small" }, `${bytes(total)} in ${store}`),
  ];
}

function modelCard(model, open, folds, remove) {
  const { model_hash, labels, policies } = model;
  const name = labels.at(-1) ?? model.architecture ?? "Unknown model";
  const buckets = policies.flatMap((entry) => entry.buckets);
  const total = buckets.length + model.unlisted_buckets;
  const { state, title } = model.standing;
  const unlisted = `${count(model.unlisted_buckets, "older build")} not shown. See: shape-cache show ${model_hash}`;
  const question = {
    title: "Remove this model's builds?",
    message: `This deletes ${count(total, "build")} (${bytes(model.bytes)}) for these files:`,
    itemList: labels.length ? labels : [name],
    hint: "The model files stay. The next job builds again.",
  };
  const facts = [model.architecture, PART_WORDS[model.part], count(total, "build"), bytes(model.bytes)];
  return folds.details(
    `model ${model_hash}`,
    { open, class: "sc-card sc-model", "data-state": state, "data-model": model_hash },
    [el("strong", {}, name), el("span", { class: "sc-chip" }, el("span", { class: "sc-dot" }), title)],
    el(
      "div",
      { class: "sc-row" },
      el(
        "div",
        { class: "sc-muted" },
        el("p", {}, facts.filter(Boolean).join(" · ")),
        el("p", {}, "Hash ", el("code", {}, model_hash)),
      ),
      iconButton("trash", `Remove all builds of ${name}`, () => remove(question, "remove_model", { model_hash })),
    ),
    labels.length > 1 && el("p", { class: "sc-muted" }, `Also seen as ${labels.slice(0, -1).join(", ")}`),
    model.problems.map((problem) => el("p", { class: "sc-problem" }, problem)),
    speeds(model),
    policies.map((entry) => [
      el("h4", {}, `Built with ${policyWords(entry.policy)}`),
      entry.buckets.length
        ? entry.buckets.map((bucket) => bucketRow(bucket, model_hash, remove))
        : el("p", { class: "sc-muted" }, "Nothing is built yet."),
    ]),
    model.unlisted_buckets > 0 && el("p", { class: "sc-muted" }, unlisted),
  );
}

function speeds({ speeds, speed_words, saved_words }) {
  const row = ({ size, workload, gain, compiled }) =>
    el(
      "div",
      { class: "sc-item sc-speed" },
      el("p", {}, `${capital(gain)} at ${size}${workload.guidance ? " with guidance" : ""}`),
      el("p", { class: "sc-muted" }, `From ${count(compiled.calls, "block call")} timed each way`),
    );
  const rows = speeds.length ? speeds.toReversed().map(row) : speed_words && el("p", { class: "sc-muted" }, speed_words);
  return rows && [el("h4", {}, "Speed"), saved_words && el("p", {}, saved_words), rows];
}

function bucketRow(bucket, model_hash, remove) {
  const question = {
    title: "Remove this build?",
    message: `${bucket.region}: ${bucket.covers}`,
    hint: "The next job that needs it builds it again, or runs those blocks uncompiled if the model is frozen.",
  };
  const size = bucket.bytes === null ? "not on disk" : bytes(bucket.bytes);
  const marks = ["favourite", "pinned"].filter((mark) => bucket[mark]);
  const facts = [...marks, `served ${count(bucket.hits, "block call")}`, `built in ${duration(bucket.build_seconds)}`, size];
  const body = { model_hash, bucket_id: bucket.id };
  return el(
    "div",
    { class: "sc-item sc-row sc-bucket", "data-bucket": bucket.id },
    el(
      "div",
      {},
      el("p", {}, capital(bucket.covers)),
      el("p", { class: "sc-muted" }, bucket.region),
      el("p", { class: "sc-muted" }, facts.join(" · ")),
      bucket.unusable && el("p", { class: "sc-problem" }, bucket.unusable),
    ),
    iconButton("trash", `Remove the build for ${bucket.covers}`, () => remove(question, "remove_bucket", body)),
  );
}
