// What a wait is for, in words.

import { brief, failureText, fromNow, number, sentence, when } from "../words.js";

const KINDS = [
  ...["review", "reconcile", "question", "secret"],
  ...["clientTool", "worker", "provider", "outage"],
];
const REVIEWED = {
  GUARD_STAGE_INPUT: "a message",
  GUARD_STAGE_OUTPUT: "a reply",
};

export const waitKind = (wait) => KINDS.find((kind) => wait[kind]);
export const callOf = (wait) => wait[waitKind(wait)]?.call;

/** An end user is told the names of only those secrets that they can give. */
export const needsPerson = (wait) =>
  Boolean(wait.review || wait.reconcile || wait.question || wait.secret?.names);

/** A wait's id ends with the position of the event that began it, in the session that has it. */
export const startOf = (sessionId, wait) => ({
  sessionId: wait.childSessionId || sessionId,
  seq: number(wait.id.match(/_(\d+)$/)?.[1]),
});

export const waitKey = (sessionId, wait) => JSON.stringify(startOf(sessionId, wait));

export function reviewed({ review, step }) {
  if (review.stage === "GUARD_STAGE_CHECK") return `the answer of ${step}`;
  return REVIEWED[review.stage] ?? `a call${review.call?.name ? ` to ${review.call.name}` : ""}`;
}

export function waitText(wait) {
  const name = callOf(wait)?.name ?? "A call";
  switch (waitKind(wait)) {
    case "review":
      return `Waiting for a review of ${reviewed(wait)}.`;
    case "question":
      return `Waiting for an answer: ${brief(wait.question.text)}`;
    case "reconcile":
      return `${name} may or may not have taken effect, and someone must find out.`;
    case "secret":
      return `${name} waits for secrets: ${wait.secret.names?.join(", ") ?? "someone else's"}.`;
    case "clientTool":
      return `${name} ${wait.clientTool.claimed ? "runs in a client" : "waits for a client"}.`;
    case "worker":
      return wait.worker.workerId
        ? `${name} runs in the worker ${wait.worker.workerId}.`
        : `${name} waits for a free worker of ${wait.worker.name}.`;
    case "provider":
      return `Waiting for the provider ${wait.provider.name}. ${sentence(wait.reason)}`;
    case "outage":
      return outageText(wait);
    default:
      return sentence(wait.reason) || "Waiting for someone else, such as a reviewer.";
  }
}

const RESOURCE_EXHAUSTED = 8;

function outageText({ outage: { model, failure = {}, giveUpTime }, expireTime }) {
  if (!model) return "The model is not answering.";
  const isBusy = failure.reason === "PROVIDER_RATE_LIMITED";
  const what =
    !isBusy && failure.code === RESOURCE_EXHAUSTED
      ? "A limit of the server holds the turn back."
      : `The provider of ${model} is ${isBusy ? "busy" : "down"}.`;
  const next = new Date(expireTime) > Date.now() ? ` The next try is ${fromNow(expireTime)}.` : "";
  const end = giveUpTime ? ` The turn gives up at ${when(giveUpTime)}.` : "";
  return `${what}${next}${end} Cause: ${brief(failureText(failure), 300)}`;
}
