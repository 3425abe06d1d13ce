// Decides what the nodes and the panel say, from the feed's data and the open workflow. It touches neither.
import { DEFAULT_POLICY, STATE_WORDS, capital, count, elapsed } from "./words.js";

const WAITS = {
  building: "Building",
  restoring: "Restoring",
  tracing: "Checking",
  verifying: "Checking",
  storing: "Saving",
};
const CANCELLING = { state: "cold", title: "Cancelling", line: "The job stops in a moment. What is built is kept." };

/**
 * `node` has its `id`, its `part`, the `file` of its loader if that is known, and its `settings` as they are now. Gives
 * `state`, `title`, `line` and `notes`; in a wait `progress`; and where its model is known, `model` and its `standing`.
 */
export function nodeStatus(node, data) {
  const last = data.nodes[node.id];
  const run = last?.run;
  if (last?.last_job === "skipped") {
    return { state: "cold", title: "Skipped in the last job", line: "Of the Compile nodes in a chain, only the last one counts." };
  }
  if (!run && !node.file) return { state: "unknown", title: "Not known until it runs", line: "Its loader names no file." };

  const sameFile = run && isSameFile(node, run.label);
  const model = data.models.find((model) =>
    sameFile ? model.model_hash === run.model_hash : model.part === node.part && model.labels.includes(node.file),
  );
  const settings = settingsOf(node, run?.settings);
  const entry = model?.policies.find(({ policy }) => samePolicy(policy, settings));
  const standing = standingOf(entry, settings);
  const job = sameFile && model && samePolicy(run.settings, settings) && run.state !== "running" ? run : null;
  const when = last?.passed_by ? "Its last job" : last?.last_job === "cached" ? "ComfyUI had the last job cached. Before" : "Last job";
  const jobLine = job && `${when} · ${job.summary}`;
  const gains = entry?.warm ? [!job?.gain && model.speed_words, model.saved_words] : [];
  const said = (status, ...notes) => ({ ...status, notes: [...notes, ...gains].filter(Boolean), model: model?.model_hash, standing });

  const build = data.background.find((item) => item.model_hash === model?.model_hash && samePolicy(item.policy, settings));
  if (run?.state === "running") return said(runStatus(run, data), build && `In the background: ${build.time_left}`);
  if (build) return said(buildStatus(build), jobLine, job?.advice);
  const ahead = { ...standing, line: outlook(standing.state, entry) };
  if (!job) return said(ahead);
  const isBuiltSince = entry?.warm && job.eager_calls && (job.queued_builds || (!job.built && model.built_at > job.started_at));
  const isRemovedSince = job.compiled_calls && !job.eager_calls && (!entry?.warm || entry.unbuilt_regions);
  if (isBuiltSince || isRemovedSince) return said(ahead, jobLine);
  const wouldRecur = ["freeze_after_warmup", "warmup_runs", "max_graphs"].every((n) => settings[n] === job.settings[n]);
  if (!(job.eager_calls && wouldRecur) || job.cancelled) return said({ ...standing, line: jobLine }, wouldRecur && !job.cancelled && job.advice);
  return said({ state: "eager", title: job.compiled_calls ? "Partly compiled" : "Not compiled", line: jobLine }, job.advice);
}

/** A model's state in the panel is that of its Compile node, if the open workflow has one. `statuses` are theirs. */
export function modelStanding(model, statuses) {
  const own = statuses.find((status) => status.model === model.model_hash);
  if (own) return own.standing;
  const warm = model.policies.filter((entry) => entry.warm);
  const state = model.frozen ? "frozen" : warm.length ? "warm" : model.unlisted_buckets ? "stored" : "cold";
  return { state, title: titleOf(state, warm.length && warm.every((entry) => entry.unbuilt_regions)) };
}

/** For a run that is under way. */
export function runStatus({ activity, summary, frozen, eager_calls, compiled_calls }, { cancelling }) {
  if (cancelling) return CANCELLING;
  if (activity) {
    const { phase, seconds } = activity;
    return { state: "building", title: `${WAITS[phase] ?? capital(phase)}, ${elapsed(seconds)}`, ...partOf(activity) };
  }
  const state = eager_calls ? "eager" : frozen ? "frozen" : compiled_calls ? "warm" : "cold";
  return { state, title: "Running", line: `This job · ${summary}` };
}

/** For a build that no job waits for. */
export function buildStatus(build) {
  const title = build.seconds === null ? "Waiting to build" : `Building in the background, ${elapsed(build.seconds)}`;
  return { state: "building", title, ...partOf(build) };
}

/** A line for each Compile node in the workflow's last job. */
export function reportStatus({ nodes }) {
  const lines = Object.values(nodes)
    .filter(({ run, passed_by }) => run && !passed_by)
    .sort((one, other) => one.run.started_at - other.run.started_at)
    .map(({ run, last_job }) => `${run.label ?? run.architecture} · ${last_job === "cached" ? "from ComfyUI's cache. Before · " : ""}${run.summary}`);
  const none = Object.keys(nodes).length ? "No Compile node was in the last job." : "After a job, this says how it ran.";
  return { line: lines[0] ?? none, notes: lines.slice(1) };
}

/** `node` has its `id`, its `settings` and any `problem` in them. `compiles` are the workflow's, as for `nodeStatus`. */
export function warmUpStatus(node, compiles, data) {
  const all = data.warm_ups[node.id] ?? [];
  const running = all.find(({ state }) => state === "running");
  if (running) {
    const { entry, number, entries } = running;
    const waits = data.running.filter((run) => run.activity).map((run) => runStatus(run, data));
    const notes = waits.map(({ title, line }) => `${title} · ${line}`);
    if (data.cancelling) return CANCELLING;
    return { state: "building", title: `Warming up, ${number} of ${entries}`, line: entry, notes, progress: (number - 0.5) / entries };
  }
  if (node.problem) return { state: "eager", title: "The list cannot be read", line: node.problem };
  const again = (title, why) => ({ state: "cold", title, line: `${why} Press Run to warm it up.` });
  const isListed = ({ lists }) => Object.entries(lists).every(([name, text]) => (node.settings[name] ?? text) === text);
  const last = all.findLast(isListed);
  if (!last) return again("Not warmed up yet", all.length ? "The list has changed." : "It has not run since ComfyUI started.");
  const [total, ...lines] = last.lines;
  if (last.state !== "finished") {
    const line = `It stopped at ${last.entry}, ${last.number} of ${last.entries}. What was built is kept.`;
    return { state: "eager", title: capital(last.state), line };
  }
  for (const [id, { model_hash, label, policy, buckets }] of Object.entries(last.nodes)) {
    const compile = compiles.find((compile) => compile.id === id);
    if (!compile || !isSameFile(compile, label) || !samePolicy(policy, settingsOf(compile, policy))) {
      return again("No longer covered", "The model or its Compile node has changed.");
    }
    const model = data.models.find((model) => model.model_hash === model_hash);
    const present = model?.policies.flatMap((entry) => entry.buckets).map((bucket) => !bucket.unusable && bucket.id) ?? [];
    if (!model?.unlisted_buckets && !buckets.every((bucket) => present.includes(bucket))) {
      return again("No longer covered", "A build that it used is gone.");
    }
  }
  return { state: last.covered ? "warm" : "eager", title: total, line: lines[0], notes: lines.slice(1) };
}

function standingOf(entry, settings) {
  const warm = entry?.warm ?? false;
  // As `is_frozen` in shape_cache/cache/freeze.py.
  const missing = settings.warmup_runs - (entry?.runs ?? Infinity);
  const frozen = settings.freeze_after_warmup && (settings.warmup_runs === 0 || (warm && missing <= 0));
  const state = frozen ? "frozen" : warm ? "warm" : "cold";
  const thawing = settings.freeze_after_warmup && warm && !frozen ? `, freezes in ${count(missing, "job")}` : "";
  return { state, title: titleOf(state, warm && entry.unbuilt_regions) + thawing };
}

function titleOf(state, isPartial) {
  return !isPartial ? STATE_WORDS[state] : state === "frozen" ? "Frozen, partly built" : "Partly built";
}

function partOf({ region, number, regions, time_left }) {
  const part = regions > 1 ? `${region}, part ${number} of ${regions}` : region;
  return { line: time_left ? `${capital(time_left)} · ${part}` : part, progress: (number - 0.5) / regions };
}

function outlook(state, entry) {
  const buckets = entry?.buckets ?? [];
  if (entry?.warm && entry.unbuilt_regions) {
    const next = state === "frozen" ? "To build it, run once with freeze off." : "The next job builds it.";
    return `There is no build for ${count(entry.unbuilt_regions, "kind")} of block. ${next}`;
  }
  if (entry?.warm) {
    const covers = new Set(buckets.filter((bucket) => !bucket.unusable).map((bucket) => bucket.covers));
    return `Built for ${[...covers].join("; ")}`;
  }
  if (state === "frozen") return "Nothing is built yet, and with warmup_runs at 0 nothing will be.";
  if (buckets.length) return `The next job builds again. ${buckets[0].unusable}`;
  return "The next job builds, unless a model of the same kind already has.";
}

function isSameFile(node, label) {
  return !node.file || !label || node.file === label;
}

/** What another node computes is taken from `earlier`. */
function settingsOf(node, earlier) {
  const known = Object.entries(node.settings).filter(([, value]) => value !== undefined);
  return { ...DEFAULT_POLICY, warmup_runs: 1, ...earlier, ...Object.fromEntries(known) };
}

/** As `Settings.policy` in shape_cache/settings.py: two of the switches count only with `dynamic`. */
function samePolicy(one, other) {
  const idle = one.dynamic ? [] : ["duck_shape", "size_oblivious"];
  return Object.keys(DEFAULT_POLICY).every((name) => idle.includes(name) || one[name] === other[name]);
}
