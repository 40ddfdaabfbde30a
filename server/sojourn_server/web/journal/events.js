// Reads parts of a journal. A long one is never read whole.

import { call } from "../api/connect.js";
import { number } from "../words.js";

export const PAGE_EVENTS = 200;
export const MOST_TURN_EVENTS = 10_000;
const ENVELOPE = new Set([
  ...["seq", "time", "turn", "commandId", "commandDigest"],
  ...["actor", "wholeBlobId", "requests", "outset"],
]);

/** An event that is not for an end user has no kind. */
export const kindOf = (event) => Object.keys(event).find((key) => !ENVELOPE.has(key)) ?? "";

/** Gives the events after one position, up to another or to the journal's end. */
export async function readEvents(sessionId, afterSeq, throughSeq, signal) {
  const events = [];
  for (let cursor = Math.max(afterSeq, 0); cursor < throughSeq; ) {
    const request = { sessionId, afterSeq: cursor, pageSize: throughSeq - cursor };
    const page = await call("ListEvents", request, signal);
    events.push(...(page.events ?? []));
    if (!page.events) break;
    cursor = number(events.at(-1).seq);
    if (cursor >= number(page.lastSeq)) break;
  }
  return events;
}

export async function readEvent(sessionId, seq, signal) {
  return (await readEvents(sessionId, seq - 1, seq, signal))[0];
}

/** Gives a function that loads the turn of the event at `seq`, and later only what is new of it. */
export function turnReader(sessionId, seq) {
  let turn, events, cursor;
  const ofTurn = (page) => page.filter((event) => event.turn === turn);
  const has = (kind) => events.some((event) => event[kind]);

  async function readStart(signal) {
    const event = await readEvent(sessionId, seq, signal);
    turn = event?.turn;
    events = turn ? [event] : [];
    const limit = Math.max(seq - MOST_TURN_EVENTS, 0);
    for (let end = seq - 1; turn && end > limit && !has("turnQueued"); end -= PAGE_EVENTS) {
      events = [...ofTurn(await readEvents(sessionId, end - PAGE_EVENTS, end, signal)), ...events];
    }
    cursor = seq;
  }

  return async (signal) => {
    if (cursor === undefined) await readStart(signal);
    const isCut = () => cursor - seq >= MOST_TURN_EVENTS;
    while (turn && !has("turnFinished") && !isCut()) {
      const page = await readEvents(sessionId, cursor, cursor + PAGE_EVENTS, signal);
      events = [...events, ...ofTurn(page)];
      cursor += page.length;
      if (page.length < PAGE_EVENTS) break;
    }
    return { turn, events, isPartial: !has("turnQueued") || (isCut() && !has("turnFinished")) };
  };
}
