// Has the server read a Warm-up node's lists as they are typed. ComfyUI shows a refusal's cause only in its details.
import { feed } from "./feed.js";
import { call } from "./server.js";

const FIELDS = ["sizes", "batches", "frames", "favourites"];
const LONGEST_QUERY = 8000; // a longer one is checked when it is queued
const answers = new Map();

/** What is wrong with them, if that is known by now. */
export function listProblem(settings) {
  const query = String(new URLSearchParams(FIELDS.filter((name) => settings[name]).map((name) => [name, settings[name]])));
  if (query.length < LONGEST_QUERY && !answers.has(query)) {
    answers.set(query, null);
    call(`warm_list?${query}`).then(
      ({ problem }) => (answers.set(query, problem), feed.redraw()),
      () => answers.delete(query),
    );
  }
  return answers.get(query);
}
