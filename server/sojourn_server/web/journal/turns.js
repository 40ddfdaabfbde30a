// Tells events as a conversation: turns, each with its messages, calls and notes.

import { awaited, brief, capitalized, enumWord, failureText, joined, sentence } from "../words.js";
import { kindOf } from "./events.js";

/**
 * Gives blocks in order. A block has `items`, and where it is a turn's also its `number`, the
 * events `queued` and `finished`, and `isRewound`. The events may begin in the middle of a turn.
 */
export function blocksOf(events) {
  const story = { blocks: [], turns: new Map(), calls: new Map() };
  for (const event of events) {
    const kind = kindOf(event);
    const note = NOTES[kind]?.(event[kind], event);
    if (note) add(story, event, { kind: "note", text: note });
    TELL[kind]?.(event[kind], event, story);
  }
  return story.blocks;
}

function blockOf({ blocks, turns }, event) {
  const number = event.turnsRewound ? undefined : event.turn;
  const known = number ? turns.get(number) : !blocks.at(-1)?.number && blocks.at(-1);
  if (known) return known;
  blocks.push({ number, seq: event.seq, items: [] });
  if (number) turns.set(number, blocks.at(-1));
  return blocks.at(-1);
}

function add(story, event, item) {
  const { items } = blockOf(story, event);
  items.push({ ...item, key: `${event.seq}.${items.length}`, isCut: Boolean(event.wholeBlobId) });
  return items.at(-1);
}

function callItem(story, event, id) {
  if (!story.calls.has(id)) story.calls.set(id, add(story, event, { kind: "call", call: { id } }));
  return story.calls.get(id);
}

function ended({ result = {} }, event, story) {
  const item = callItem(story, event, result.callId);
  Object.assign(item, { result, endTime: event.time });
  item.isCut ||= Boolean(event.wholeBlobId);
}

const TELL = {
  turnQueued({ input, callId, loop }, event, story) {
    blockOf(story, event).queued = event;
    if (input && !callId && !loop) add(story, event, { kind: "message", input });
  },
  turnSteered({ input = {} }, event, story) {
    add(story, event, { kind: "message", input, caption: "Steer" });
  },
  assistantMessage(reply, event, story) {
    if (reply.text || reply.reasoning) add(story, event, { kind: "reply", reply });
    const note = CUT_SHORT[reply.finishReason];
    if (note) add(story, event, { kind: "note", text: `${note} ${reply.refusal ?? ""}` });
    for (const call of reply.toolCalls ?? []) callItem(story, event, call.id).call = call;
  },
  toolStarted({ call = {}, childSessionId }, event, story) {
    Object.assign(callItem(story, event, call.id), { call, childSessionId, startTime: event.time });
  },
  toolFinished: ended,
  callDeferred: ended,
  waitEnded({ answer }, event, story) {
    if (answer) add(story, event, { kind: "message", input: { text: answer }, caption: "Answer" });
  },
  turnFinished({ result = {} }, event, story) {
    const block = blockOf(story, event);
    block.finished = event;
    const isOnlyOutput = result.outputJson && !block.items.some((item) => item.reply);
    if (isOnlyOutput) add(story, event, { kind: "output", json: result.outputJson });
    if (result.failure) add(story, event, { kind: "failure", text: failureText(result.failure) });
  },
  turnsRewound({ lastTurn }, event, { turns }) {
    for (const [number, block] of turns) {
      block.isRewound ||= number >= event.turn && number <= lastTurn;
    }
  },
};

const CUT_SHORT = {
  FINISH_REASON_LENGTH: "The reply reached its output limit.",
  FINISH_REASON_REFUSED: "The model refused.",
  FINISH_REASON_INTERRUPTED: "The reply was cut short.",
};

const NOTES = {
  turnQueued({ loop, retryOf, callId, input }) {
    if (loop) return `Loop ${loop}: ${brief(input?.text) || "runs"}`;
    if (retryOf) return `This goes on from turn ${retryOf}.`;
    return callId && "The agent is told how a background call ended.";
  },
  waitEnded({ outcome, comment, reviewer, argumentsJson }, { actor }) {
    if (outcome === "WAIT_OUTCOME_SATISFIED") return "";
    if (outcome === "WAIT_OUTCOME_LOST") return "A worker was lost while it ran a call.";
    if (outcome === "WAIT_OUTCOME_EXPIRED") return "A wait ran out of time.";
    if (outcome === "WAIT_OUTCOME_WITHDRAWN") return "A wait was withdrawn.";
    const by = reviewer || actor ? ` by ${reviewer || actor}` : "";
    const edited = argumentsJson ? ", with other arguments" : "";
    return `${capitalized(enumWord(outcome))}${by}${edited}. ${comment ?? ""}`;
  },
  guardDecided: ({ verdict, reason }) => verdict === "VERDICT_BLOCK" && `Blocked: ${reason}`,
  turnRecovered: () => "The turn goes on after a restart.",
  callCut: () => "The server stopped while it ran a background call.",
  answerRejected: ({ reason }) => `The model is asked again: ${reason}`,
  contentWithdrawn: () => "Content that the provider refuses has left the model's context.",
  sessionFaulted: () => "The server hit a fault of its own. Its log has the cause.",
  messageRedacted: ({ seq }) => `The message at position ${seq} was redacted.`,
  sessionPaused: () => "Paused.",
  sessionResumed: () => "Resumed.",
  sessionForked: ({ parent }) => `Forked from ${parent?.sessionId}.`,
  sessionImported: () => "The conversation up to here was imported.",
  historyBroughtIn: () => "The conversation up to here was brought in.",
  contextReset: ({ forIteration }) => !forIteration && "The context was reset.",
  contextCompacted: () => "The context was compacted.",
  turnsRewound: ({ lastTurn }, { turn }) =>
    turn === lastTurn ? `Turn ${turn} was rewound.` : `Turns ${turn} to ${lastTurn} were rewound.`,
  agentUpdated: ({ agent = {} }) => `The agent is now ${agent.name}, revision ${agent.revision}.`,
  handedOff: ({ fromAgent, agent, reason }) =>
    `${fromAgent} handed off to ${agent?.name}. ${reason ?? ""}`,
  feedbackGiven({ turn, rating, comment }) {
    const said = joined(rating?.replace("RATING_", "").toLowerCase(), comment);
    return said && `Feedback on turn ${turn}: ${said}`;
  },
  attemptOpened: ({ step, attempt }) => `${step}: attempt ${attempt?.number}`,
  checkDecided: ({ step, verdict: { check, passed, feedback = "" } = {} }) =>
    `${step}: ${check} ${passed ? "passed" : `failed. ${brief(feedback, 300)}`}`,
  stepFinished({ step, failure, skipReason }) {
    if (failure) return `${step}: failed. ${failureText(failure)}`;
    return `${step}: ${skipReason ? `skipped. ${sentence(skipReason)}` : "completed"}`;
  },
  loopPlanned: ({ loop, plan }) => !plan?.stop && `Loop ${loop} waits for ${awaited(plan)}.`,
  loopInterrupted: ({ loop, failure }) => `Loop ${loop} was interrupted. ${failureText(failure)}`,
  loopFinished: ({ loop, reason }) => `Loop ${loop} ended: ${reason}`,
};

export const turnStatus = ({ finished }) => enumWord(finished?.turnFinished.result?.status);
