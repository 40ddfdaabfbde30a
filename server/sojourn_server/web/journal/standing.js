// Why a session is not moving, or what it is doing.

import { awaited, enumWord, failureText, loopName, plural } from "../words.js";
import { spansOf } from "./spans.js";
import { needsPerson, waitText } from "./waits.js";

const RESUME = { label: "Resume", command: { resume: {} } };

/** Gives reasons, the weightiest first. Each has a `tone`, a `text` and perhaps a `remedy`. */
export function standingOf(session, events = []) {
  const status = enumWord(session.status);
  const reasons = [
    status === "paused" && pause(events),
    ...(session.waits ?? []).map(waiting),
    status === "error" && failure(session),
    status === "running" && working(session, events),
    ...(session.loops ?? []).map(looping),
    queue(session),
  ].filter(Boolean);
  return reasons.length ? reasons : [{ tone: "quiet", text: idleText(session) }];
}

function pause(events) {
  const paused = events.findLast((event) => event.sessionPaused)?.sessionPaused ?? {};
  const how = (paused.checkpoint && " at a checkpoint") || (paused.byParent && " by its parent");
  const text = `Paused${how || ""}. Nothing starts until it is resumed.`;
  return { tone: "attention", text, remedy: RESUME };
}

function waiting(wait) {
  const isUnderWay = wait.worker?.workerId || wait.clientTool?.claimed;
  const canRetry = wait.outage && !wait.childSessionId;
  return {
    tone: isUnderWay ? "active" : "attention",
    text: waitText(wait),
    remedy: canRetry && { label: "Try now", command: { retry: {} } },
    needsPerson: needsPerson(wait),
  };
}

function failure(session) {
  const isWorkflow = session.workflowStatus === "TURN_STATUS_FAILED";
  const what = isWorkflow ? "The workflow" : "The last turn";
  return {
    tone: "bad",
    text: `${what} failed. ${failureText(session.lastResult?.failure)}`,
    remedy: { label: "Retry", command: isWorkflow ? { retryWorkflow: {} } : { retry: {} } },
  };
}

function working(session, events) {
  const { activeTurn, childSessionIds = [], backgroundCalls = [], waits } = session;
  const spans = spansOf(events.filter((event) => activeTurn && event.turn === activeTurn));
  const doings = [
    ...spans.filter((span) => !span.end && span.doing).map((span) => span.doing),
    ...backgroundCalls.map((call) => `${call.name} is in the background.`),
    childSessionIds.length && `${plural(childSessionIds.length, "child session")} at work.`,
  ].filter(Boolean);
  if (!doings.length && waits) return null;
  return { tone: "active", text: [...new Set(doings)].slice(0, 4).join(" ") || "At work." };
}

function looping(loop) {
  const name = loopName(loop);
  const remedy = (label, kind) => ({ label, command: { [kind]: { loop: loop.number } } });
  switch (enumWord(loop.status)) {
    case "waiting": {
      const cause = awaited(loop.plan, loop.spec?.signalKey || loop.spec?.onSignal);
      const text = `${name} sleeps${cause && ` until ${cause}`}.`;
      return { tone: "quiet", text, remedy: remedy("Run now", "runLoop") };
    }
    case "paused":
      return { tone: "quiet", text: `${name} is paused.`, remedy: remedy("Resume", "resumeLoop") };
    case "interrupted": {
      const text = `${name} failed too often in a row. ${failureText(loop.failure)}`;
      return { tone: "bad", text, remedy: remedy("Retry", "retryLoop") };
    }
    default:
      return loop.turn ? null : { tone: "active", text: `${name} plans its next iteration.` };
  }
}

function queue({ queuedTurns }) {
  return queuedTurns && { tone: "quiet", text: `${plural(queuedTurns.length, "turn")} queued.` };
}

function idleText({ workflow, workflowStatus, lastResult, parent }) {
  if (workflow) return `The workflow has ended: ${enumWord(workflowStatus)}.`;
  if (!lastResult) return "It waits for its first message.";
  const lead = enumWord(lastResult.status) === "cancelled" ? "The last turn was cancelled. " : "";
  return lead + (parent ? "Its parent has no work for it." : "It waits for the next message.");
}
