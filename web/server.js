// Calls the pack's routes.
import { api } from "../../scripts/api.js";

/** A GET, or with `body` a POST. Throws an Error whose message can be shown as it is. */
export async function call(route, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  let response;
  try {
    response = await api.fetchApi(`/shape_cache/${route}`, body && post);
  } catch {
    throw new Error("ComfyUI does not answer. Check that it is running.");
  }
  const answer = await response.json().catch(() => null);
  if (response.ok && answer) return answer;
  throw new Error(answer?.error ?? `ComfyUI answered with status ${response.status}. Its log has the cause.`);
}
