// The one way in which the pack makes elements. A string becomes a text node, so a file name is never markup.

/** `attributes` may hold listeners, such as `onclick`. Children may be nested lists; null and false are left out. */
export function el(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value !== null && value !== undefined && value !== false) element.setAttribute(name, value);
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export function iconButton(icon, label, onclick) {
  const attributes = { type: "button", class: "sc-icon", title: label, "aria-label": label, onclick };
  return el("button", attributes, el("i", { class: `pi pi-${icon}`, "aria-hidden": "true" }));
}

/** `fraction` is from 0 to 1. */
export function progressBar(fraction) {
  const percent = Math.round(100 * fraction);
  const bar = el("div", { style: `width: ${percent}%` });
  return el("div", { class: "sc-progress", role: "progressbar", "aria-valuenow": percent }, bar);
}

/** Remembers which <details> the user has opened or closed, since a section is drawn anew when its data changes. */
export class Folds {
  #chosen = new Map();

  details(key, { open = false, ...attributes }, summary, ...children) {
    const onclick = (event) => this.#chosen.set(key, !event.currentTarget.parentElement.open);
    const shown = (this.#chosen.get(key) ?? open) && "";
    return el("details", { ...attributes, open: shown }, el("summary", { onclick }, summary), children);
  }

  open(key) {
    this.#chosen.set(key, true);
  }
}
