// Numbers and lists as people read them.

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export const byName = new Intl.Collator("en", { numeric: true }).compare;

export const within = (value, least, most) => Math.min(most, Math.max(least, value));

const rounded = (value, digits) => value.toLocaleString("en", { maximumSignificantDigits: digits });

export const milliseconds = (value) => `${rounded(value, value < 1 ? 2 : 3)} ms`;

export const size = (bytes) =>
  bytes < 2 ** 20 ? `${Math.ceil(bytes / 2 ** 10)} KiB` : `${rounded(bytes / 2 ** 20, 3)} MiB`;

export const score = (value) =>
  value === null ? "–" : value.toFixed(Math.abs(value) < 10 ? 2 : 0).replace("-", "−");

export function duration(seconds) {
  if (seconds < 90) return `${Math.max(0, Math.round(seconds))} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

/** "Title: a, b and 3 more.", or nothing for an empty list. */
export function listed(title, items, most = 10) {
  const rest = items.length > most ? ` and ${items.length - most} more` : "";
  return items.length ? `${title}: ${items.slice(0, most).join(", ")}${rest}.` : "";
}

export const sentences = (...parts) => parts.filter(Boolean).join(" ");
