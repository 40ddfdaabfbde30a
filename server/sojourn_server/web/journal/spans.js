// Pairs the events of one turn into stretches of time.

import { enumWord } from "../words.js";
import { kindOf } from "./events.js";
import { callOf, waitKind } from "./waits.js";

const WAIT_LABELS = { clientTool: "client", reconcile: "reconciliation", secret: "secrets" };
// Only one model call of a turn is under way at a time.
const MODEL = "model";
const CUT = { outcome: "cut" };

/**
 * A span has a `kind`, a `label`, and the events that are its `start` and, once over, its `end`.
 * `doing` words it while it lasts, and `asksModel` says that its start leads to a request.
 */
export function spansOf(events) {
  const spans = [];
  const open = new Map();
  for (const event of events) {
    const end = (key, facts) => {
      if (open.has(key)) Object.assign(open.get(key), { end: event }, facts);
      open.delete(key);
    };
    const begin = (key, span) => {
      end(key, CUT);
      spans.push({ ...span, start: event });
      open.set(key, spans.at(-1));
    };
    const endAll = () => [...open.keys()].forEach((key) => end(key, CUT));
    const kind = kindOf(event);
    STEPS[kind]?.(event[kind], { begin, end, endAll });
  }
  return spans;
}

const MOST_WAIT_SHARE = 0.25;

/**
 * Gives `place(time)`, from 0 to 1. A day's wait would leave no room for the work around it, so a
 * long one is drawn shorter, and `isShortened` says so.
 */
export function scaleOf(spans, start, end) {
  const timeOf = (event) => (event ? Date.parse(event.time) : end);
  const waitsBegun = new Map([start, end].map((time) => [time, 0]));
  for (const span of spans) {
    const isWait = Number(span.kind === "wait");
    const note = (time, change) => waitsBegun.set(time, (waitsBegun.get(time) ?? 0) + change);
    note(timeOf(span.start), isWait);
    note(timeOf(span.end), -isWait);
  }
  const times = [...waitsBegun.keys()].sort((a, b) => a - b);
  let openWaits = 0;
  const gaps = times.slice(1).map((until, index) => {
    openWaits += waitsBegun.get(times[index]);
    return { until, length: until - times[index], isWait: openWaits > 0 };
  });
  const work = gaps.reduce((sum, gap) => sum + (gap.isWait ? 0 : gap.length), 0);
  const longestWait = work * MOST_WAIT_SHARE || Infinity;
  const offsets = new Map([[times[0], 0]]);
  let total = 0;
  for (const { until, length, isWait } of gaps) {
    total += isWait ? Math.min(length, longestWait) : length;
    offsets.set(until, total);
  }
  const isShortened = gaps.some((gap) => gap.isWait && gap.length > longestWait);
  return { place: (time) => offsets.get(time) / (total || 1), isShortened };
}

const guardKey = ({ callId, subjectSeq }) => `guard ${callId ?? subjectSeq}`;
const modelSpan = (label, doing) => ({ kind: "model", label, doing, asksModel: true });

const STEPS = {
  turnQueued: (_, { begin }) => begin("queue", { kind: "wait", label: "Queued" }),
  turnStarted: (_, { end }) => end("queue"),
  turnRecovered: (_, { end }) => end(MODEL, CUT),
  turnFinished: (_, { endAll }) => endAll(),
  replyStarted: (_, { begin }) => begin(MODEL, modelSpan("Model", "The model is at work.")),
  assistantMessage({ model, usage, finishReason }, { end }) {
    const reason = enumWord(finishReason);
    const outcome = ["stop", "tool calls"].includes(reason) ? "" : reason;
    end(MODEL, { label: model ?? "Model", usage, outcome });
  },
  replyHeld: (_, { end }) => end(MODEL, { outcome: "held" }),
  compactionStarted(_, { begin }) {
    begin(MODEL, modelSpan("Summary", "The model is summarising its context."));
  },
  contextCompacted: ({ usage }, { end }) => end(MODEL, { usage }),
  compactionFailed: ({ usage }, { end }) => end(MODEL, { usage, outcome: "failed" }),
  guardStarted(body, { begin }) {
    begin(guardKey(body), { kind: "check", label: "Guards", doing: "Guards are judging." });
  },
  guardDecided(body, { end }) {
    end(guardKey(body), { outcome: body.verdict?.replace("VERDICT_", "").toLowerCase() });
  },
  toolStarted({ call = {} }, { begin }) {
    begin(call.id, { kind: "tool", label: call.name, doing: `${call.name} is running.` });
  },
  toolFinished({ result = {} }, { end }) {
    const outcome = enumWord(result.outcome);
    end(result.callId, { outcome: outcome === "succeeded" ? "" : outcome });
  },
  callDeferred: ({ result = {} }, { end }) => end(result.callId, { outcome: "background" }),
  waitStarted({ wait }, { begin, end }) {
    if (wait.outage && !wait.childSessionId) end(MODEL, { outcome: "failed" });
    const kind = waitKind(wait) ?? "someone";
    const subject = callOf(wait)?.name ?? wait.step;
    const label = `Wait: ${WAIT_LABELS[kind] ?? kind}${subject ? `, ${subject}` : ""}`;
    begin(wait.id, { kind: "wait", label });
  },
  waitEnded({ waitId, outcome }, { end }) {
    end(waitId, { outcome: outcome === "WAIT_OUTCOME_SATISFIED" ? "" : enumWord(outcome) });
  },
  attemptOpened({ step, attempt }, { begin }) {
    begin(`step ${step}`, { kind: "tool", label: `${step}, attempt ${attempt?.number}` });
  },
  answerGiven: ({ step }, { end }) => end(`step ${step}`),
  attemptClosed: ({ step }, { end }) => end(`step ${step}`, { outcome: "failed" }),
  stepFinished: ({ step }, { end }) => end(`step ${step}`, { outcome: "failed" }),
  checkStarted({ step, check }, { begin }) {
    const doing = `${check} is judging ${step}.`;
    begin(`check ${step}`, { kind: "check", label: `${step}, check ${check}`, doing });
  },
  checkDecided({ step, verdict, usage }, { end }) {
    const outcome = verdict?.passed ? "passed" : "failed";
    end(`check ${step}`, { usage, outcome, asksModel: Boolean(usage?.inputTokens) });
  },
};
