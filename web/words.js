// Numbers and settings as text.

export function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

export function duration(seconds) {
  if (seconds === 0) return "0 s";
  if (seconds < 0.9995) return `${Math.max(Math.round(seconds * 1000), 1)} ms`;
  if (seconds < 9.95) return `${seconds.toFixed(1)} s`;
  return elapsed(Math.round(seconds));
}

export function elapsed(seconds) {
  const whole = Math.floor(seconds);
  return whole < 120 ? `${whole} s` : `${Math.floor(whole / 60)} min ${whole % 60} s`;
}

export function bytes(number) {
  if (number < 1e6) return `${Math.round(number / 1e3)} kB`;
  return number < 1e9 ? `${(number / 1e6).toFixed(1)} MB` : `${(number / 1e9).toFixed(2)} GB`;
}

export function sentence(text) {
  return `${capital(text)}${text.endsWith(".") ? "" : "."}`;
}

export function capital(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

export const STATE_WORDS = { cold: "Not built yet", warm: "Ready", frozen: "Frozen", stored: "Stored" };

export const DEFAULT_POLICY = {
  dynamic: true,
  unbacked: true,
  duck_shape: false,
  size_oblivious: false,
  scope: "blocks",
  mode: "default",
};
const LABELS = { dynamic: "any size", unbacked: "any batch", duck_shape: "tie equal sizes" };

export function policyWords(policy) {
  const changed = Object.keys(DEFAULT_POLICY).filter((name) => policy[name] !== DEFAULT_POLICY[name]);
  const value = (name) => ({ true: "on", false: "off" })[policy[name]] ?? policy[name];
  return changed.map((name) => `${LABELS[name] ?? name} ${value(name)}`).join(", ") || "default settings";
}
