// Decides what a Compile node says. It touches neither the page nor the server.
import { DEFAULT_POLICY, STATE_WORDS, capital, count, elapsed } from "./words.js";

const WAITS = {
  building: "Building",
  restoring: "Restoring",
  tracing: "Checking",
  verifying: "Checking",
  storing: "Saving",
};

/**
 * `node` has its `part`, the `file` of its loader if that is known, and its `settings` as they are now.
 * `last` is its entry in the nodes route, if it has one. Gives `state`, `title`, `line`, and in a wait `progress`.
 */
export function nodeStatus(node, last, { models, background }) {
  const run = last?.run;
  if (run?.state === "running") return runStatus(run);
  if (last?.last_job === "skipped") {
    return { state: "cold", title: "Skipped in the last job", line: "Of the Compile nodes in a chain, only the last one counts." };
  }

  if (!run && !node.file) return { state: "unknown", title: "Not known until it runs", line: "Its loader names no file." };

  const sameFile = run && (!node.file || !run.label || node.file === run.label);
  const model = models.find((model) =>
    sameFile ? model.model_hash === run.model_hash : model.part === node.part && model.labels.includes(node.file),
  );
  const known = Object.entries(node.settings).filter(([, value]) => value !== undefined);
  const settings = { ...DEFAULT_POLICY, warmup_runs: 1, ...run?.settings, ...Object.fromEntries(known) };
  const entry = model?.policies.find(({ policy }) => samePolicy(policy, settings));
  const build = background.find((item) => item.model_hash === model?.model_hash && samePolicy(item.policy, settings));
  if (build) return buildStatus(build);
  const warm = entry?.warm ?? false;
  // As `is_frozen` in shape_cache/cache/freeze.py.
  const missing = settings.warmup_runs - (entry?.runs ?? Infinity);
  const frozen = settings.freeze_after_warmup && (settings.warmup_runs === 0 || (warm && missing <= 0));
  const state = frozen ? "frozen" : warm ? "warm" : "cold";
  const thawing = settings.freeze_after_warmup && warm && !frozen;
  const word = state === "warm" && entry.unbuilt_regions ? "Partly built" : STATE_WORDS[state];
  const title = word + (thawing ? `, freezes in ${count(missing, "job")}` : "");

  if (!(sameFile && model && samePolicy(run.settings, settings))) return { state, title, line: outlook(state, entry) };
  const line = `${last.last_job === "cached" ? "ComfyUI had the last job cached. Before" : "Last job"} · ${run.summary}`;
  const wouldRecur = ["freeze_after_warmup", "warmup_runs", "max_graphs"].every((n) => settings[n] === run.settings[n]);
  const isBuiltSince = warm && run.queued_builds;
  if (isBuiltSince) return { state, title, line: outlook(state, entry) };
  if (run.eager_calls && wouldRecur) {
    return { state: "eager", title: run.compiled_calls ? "Partly compiled" : "Not compiled", line };
  }
  // A bucket that the last job used may have been removed since.
  return { state, title, line: !warm && run.compiled_calls ? outlook(state, entry) : line };
}

/** For a run that is under way. */
export function runStatus({ activity, summary, frozen, eager_calls, compiled_calls }) {
  if (activity) {
    const { phase, seconds } = activity;
    return {
      state: "building",
      title: `${WAITS[phase] ?? capital(phase)}, ${elapsed(seconds)}`,
      ...partOf(activity),
    };
  }
  const state = eager_calls ? "eager" : frozen ? "frozen" : compiled_calls ? "warm" : "cold";
  return { state, title: "Running", line: `This job · ${summary}` };
}

/** For a build that no job waits for. */
export function buildStatus(build) {
  const title = build.seconds === null ? "Waiting to build" : `Building in the background, ${elapsed(build.seconds)}`;
  return { state: "building", title, ...partOf(build) };
}

function partOf({ region, number, regions }) {
  return { line: regions > 1 ? `${region}, part ${number} of ${regions}` : region, progress: (number - 0.5) / regions };
}

function outlook(state, entry) {
  const buckets = entry?.buckets ?? [];
  if (entry?.warm) {
    const covers = new Set(buckets.filter((bucket) => !bucket.unusable).map((bucket) => bucket.covers));
    return `Built for ${[...covers].join("; ")}`;
  }
  if (state === "frozen") return "Nothing is built yet, and with warmup_runs at 0 nothing will be.";
  if (buckets.length) return `The next job builds again. ${buckets[0].unusable}`;
  return "The next job builds, unless a model of the same kind already has.";
}

/** As `Settings.policy` in shape_cache/settings.py: two of the switches count only with `dynamic`. */
function samePolicy(one, other) {
  const idle = one.dynamic ? [] : ["duck_shape", "size_oblivious"];
  return Object.keys(DEFAULT_POLICY).every((name) => idle.includes(name) || one[name] === other[name]);
}
