// The schema's values in words. Its JSON has 64-bit numbers as strings, and leaves zeros out.

const UNITS = [
  ["day", 86400],
  ["hour", 3600],
  ["minute", 60],
];
const relative = new Intl.RelativeTimeFormat("en", { style: "short" });
const compactNumbers = new Intl.NumberFormat("en", { notation: "compact" });
const times = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const clockTimes = new Intl.DateTimeFormat(undefined, { timeStyle: "medium" });

export const number = (value) => Number(value ?? 0);
export const count = (value) => number(value).toLocaleString("en");
export const compact = (value) => compactNumbers.format(number(value));
export const plural = (value, noun) => `${count(value)} ${noun}${number(value) === 1 ? "" : "s"}`;
export const capitalized = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const joined = (...parts) => parts.filter(Boolean).join(" · ");
export const when = (time) => times.format(new Date(time));
export const clockTime = (time) => clockTimes.format(new Date(time));
export const titleOf = (session) => session.annotations?.title || session.id;

/** Gives "tool calls" for "FINISH_REASON_TOOL_CALLS". Each enum's prefix has two words. */
export const enumWord = (name = "") => String(name).split("_").slice(2).join(" ").toLowerCase();

export function sentence(text = "") {
  // A name such as find_order must stay as it is.
  const begun = /^[a-z]+ /.test(text) ? capitalized(text) : text;
  const ended = /[.!?][)'"]+$/.test(begun);
  return !ended && /[\w)'"]$/.test(begun) ? `${begun}.` : begun;
}

export function brief(text = "", length = 160) {
  const line = text.slice(0, 10 * length).replace(/\s+/g, " ").trim();
  return line.length > length ? `${line.slice(0, length)}…` : line;
}

export function fromNow(time) {
  const seconds = (new Date(time) - Date.now()) / 1000;
  const [unit, size] = UNITS.find(([, each]) => Math.abs(seconds) >= each) ?? [];
  if (unit) return relative.format(Math.round(seconds / size), unit);
  return seconds > 1 ? "within a minute" : "just now";
}

export function duration(milliseconds) {
  const seconds = milliseconds / 1000;
  if (seconds < 1) return `${Math.max(Math.round(milliseconds), 0)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

export const tokenCount = (usage = {}) => number(usage.inputTokens) + number(usage.outputTokens);

export function tokens(usage = {}) {
  const estimate = usage.estimatedTokens ? " (estimated)" : "";
  return `${count(usage.inputTokens)} in, ${count(usage.outputTokens)} out${estimate}`;
}

export function dollars(amount) {
  const digits = amount > 0 && amount < 1 ? 4 : 2;
  const options = { minimumFractionDigits: digits, maximumFractionDigits: digits };
  return `$${amount.toLocaleString("en", options)}`;
}

/** A price that is not known is never taken for zero. */
export function cost(usage = {}) {
  const known = dollars(number(usage.costNanos) / 1e9);
  if (number(usage.pricedTokens) >= tokenCount(usage)) return known;
  return usage.pricedTokens || usage.costNanos ? `at least ${known}` : "unknown";
}

export function spending(usage) {
  if (!tokenCount(usage)) return "";
  return joined(`${compact(tokenCount(usage))} tokens`, cost(usage) !== "unknown" && cost(usage));
}

export function failureText({ message, providerRequestId } = {}) {
  return sentence(message) + (providerRequestId ? ` Provider request: ${providerRequestId}` : "");
}

export function progressText({ message, done, total }) {
  const outOf = total === undefined ? "" : ` of ${count(total)}`;
  return joined(brief(message), done !== undefined && count(done) + outOf) || "At work";
}

/** Says what will start a loop's next iteration. */
export function awaited(plan = {}, standingKey) {
  const keys = [...new Set([plan.signalKey, standingKey])].filter(Boolean);
  const causes = [plan.dueTime && when(plan.dueTime), ...keys.map((key) => `the signal ${key}`)];
  return causes.filter(Boolean).join(" or ");
}

export const loopName = (loop) => `Loop ${loop.spec?.name || loop.number}`;
