// The panel's section on whether this machine can build.
import { el } from "./dom.js";

export function doctorSection(doctor, folds) {
  const heading = el("h3", {}, "This machine");
  if (!doctor) return [heading, el("p", { class: "sc-muted" }, "Checking...")];
  const verdict = doctor.ok ? `Ready to build for ${doctor.device}` : `Not ready for ${doctor.device}`;
  const attributes = { open: !doctor.ok, class: "sc-card" };
  return [heading, folds.details(`doctor ${doctor.ok}`, attributes, verdict, doctor.findings.map(finding))];
}

function finding({ subject, text, fix }) {
  return el(
    "div",
    { class: fix ? "sc-item sc-problem" : "sc-item" },
    el("p", {}, el("strong", {}, subject), " ", text),
    fix && el("p", {}, `To fix it, ${fix}.`),
  );
}
