// Reads the open workflow, subgraphs included.
import { app } from "../../scripts/app.js";

/** By node type: the name of its first input, which is also what the server calls that part of a checkpoint. */
export const PARTS = {
  ShapeCacheCompile: "model",
  ShapeCacheCompileVAE: "vae",
  ShapeCacheCompileControlNet: "control_net",
};
export const REPORT = "ShapeCacheReport";
export const WARM_UP = "ShapeCacheWarmUp";
const TYPES = [...Object.keys(PARTS), REPORT, WARM_UP];
const MODEL_FILE = /\.(safetensors|sft|gguf|ckpt|pt|pth|bin)$/i; // nodes/wrappers/origin.py has the same list
const BYPASS = 4; // a node's mode
const LONGEST_CHAIN = 1000; // a workflow in the making may have a loop

/** A place is one of the pack's nodes and its `hosts`, the subgraph nodes around it. A subgraph that is used twice gives two. */
export function* places(graph = app.rootGraph, hosts = []) {
  for (const node of graph?.nodes ?? []) {
    if (TYPES.includes(node.comfyClass)) yield { node, hosts };
    else if (node.subgraph && !hosts.includes(node)) yield* places(node.subgraph, [...hosts, node]);
  }
}

/** A place as `status.js` takes it. */
export function described(place) {
  const part = PARTS[place.node.comfyClass];
  const settings = Object.fromEntries((place.node.widgets ?? []).map(({ name }) => [name, valueOf(place, name)]));
  return { id: executionId(place), part, file: part && loaderFile(place), settings };
}

/** The Compile nodes that a job would go through. */
export function activeCompiles() {
  return [...places()].filter((place) => PARTS[place.node.comfyClass] && !isOff(place) && hasSource(place)).map(described);
}

/** The id that the node has in a prompt. */
function executionId({ node, hosts }) {
  return [...hosts, node].map(({ id }) => id).join(":");
}

/** A widget's value, or that of the subgraph input which stands for it. Undefined if another node computes it. */
function valueOf({ node, hosts }, name) {
  const link = linkInto(node, node.inputs?.find((input) => input.name === name));
  if (!link) return node.widgets?.find((widget) => widget.name === name)?.value;
  const source = !link.originIsIoNode && node.graph.getNodeById(link.origin_id);
  if (source?.type.startsWith("Primitive") && !linkInto(source, source.inputs?.[0])) return source.widgets?.[0]?.value;
  const host = link.originIsIoNode && hosts.at(-1);
  return host ? valueOf({ node: host, hosts: hosts.slice(0, -1) }, host.inputs[link.origin_slot]?.name) : undefined;
}

export function hasSource({ node }) {
  return Boolean(linkInto(node, node.inputs?.find((input) => input.name === PARTS[node.comfyClass])));
}

/** Whether the node, or a subgraph around it, is muted or bypassed. */
export function isOff({ node, hosts }) {
  return [node, ...hosts].some(({ mode }) => mode === LiteGraph.NEVER || mode === BYPASS);
}

/** The name of the file that the place's model comes from, where a plain chain leads to its loader. */
function loaderFile(place) {
  const part = PARTS[place.node.comfyClass];
  let { node, hosts } = place;
  const sameKind = () => node.inputs?.find((input) => input.name === part || node.type === "Reroute");
  let link = linkInto(node, sameKind());
  for (let step = 0; link && step < LONGEST_CHAIN; step++) {
    if (link.originIsIoNode) {
      [node, hosts] = [hosts.at(-1), hosts.slice(0, -1)];
      link = linkInto(node, node?.inputs[link.origin_slot]);
      continue;
    }
    node = (hosts.at(-1)?.subgraph ?? app.rootGraph).getNodeById(link.origin_id);
    if (node?.subgraph) {
      hosts = [...hosts, node];
      link = node.subgraph.getLink(node.subgraph.outputs[link.origin_slot]?.linkIds[0]);
    } else if (node && sameKind()) {
      link = linkInto(node, sameKind());
    } else {
      const values = (node?.widgets ?? []).map((widget) => valueOf({ node, hosts }, widget.name));
      const path = values.find((value) => typeof value === "string" && MODEL_FILE.test(value));
      return path?.split(/[\\/]/).at(-1) ?? null;
    }
  }
  return null;
}

function linkInto(node, input) {
  return input?.link === null || input?.link === undefined ? null : node.graph?.getLink(input.link);
}
