// Follows one session: its newest events, the reply being streamed, and its calls' progress.

import { call, stream } from "../api/connect.js";
import { useLoad } from "../api/hooks.js";
import { keepWatching } from "../api/patience.js";
import { useLayoutEffect, useMemo, useState } from "../html.js";
import { number } from "../words.js";
import { PAGE_EVENTS, readEvents } from "./events.js";

const KEPT_EVENTS = 2000;

class LiveJournal {
  /** Consecutive, and ending at the cursor. It is null until the first of them are read. */
  events = null;
  attached = null;
  preview = null;
  progress = new Map();
  error = null;
  /** Grows whenever what was read before may no longer hold. */
  edition = 0;
  #cursor = 0;
  #kept = KEPT_EVENTS;

  constructor(sessionId, onChange) {
    this.sessionId = sessionId;
    this.onChange = onChange;
  }

  get lastSeq() {
    return this.#cursor;
  }

  get hasEarlier() {
    return number(this.events[0]?.seq) > 1;
  }

  follow(signal) {
    const onError = (error) => {
      this.error = error;
      this.onChange();
    };
    keepWatching((attempt) => this.#watch(attempt), onError, signal);
  }

  async loadEarlier() {
    const end = number(this.events[0].seq) - 1;
    this.#kept = Infinity;
    const earlier = await readEvents(this.sessionId, end - PAGE_EVENTS, end);
    if (number(this.events[0].seq) === end + 1) this.events = [...earlier, ...this.events];
    this.onChange();
  }

  async #watch(signal) {
    if (!this.events) await this.#readNewest(signal);
    const request = { sessionId: this.sessionId, afterSeq: this.#cursor };
    for await (const { updates = [] } of stream("WatchSession", request, signal)) {
      // A redaction changes earlier events, and a long absence is quicker to skip than to read.
      if (updates.some((update) => this.#outdates(update))) return this.#readNewest(signal);
      const events = updates.flatMap((update) => update.event ?? []);
      updates.forEach((update) => this.#take(update));
      if (events.length) this.events = [...this.events, ...events].slice(-this.#kept);
      this.onChange();
    }
  }

  #outdates({ event, attached }) {
    return event?.messageRedacted || number(attached?.lastSeq) - this.#cursor > KEPT_EVENTS;
  }

  async #readNewest(signal) {
    const { session } = await call("GetSession", { sessionId: this.sessionId }, signal);
    const lastSeq = number(session.lastSeq);
    this.events = await readEvents(this.sessionId, lastSeq - PAGE_EVENTS, lastSeq, signal);
    this.#cursor = lastSeq;
    this.edition++;
    this.#take({ attached: session });
    this.onChange();
  }

  #take({ attached, event, delta, progress }) {
    if (attached) {
      // The stream restates whatever is still under way, so nothing is shown twice.
      Object.assign(this, { attached, preview: null, progress: new Map(), error: null });
    } else if (delta) {
      const { text = "", reasoning = "" } = (!delta.restart && this.preview) || {};
      this.preview = {
        turn: delta.turn,
        text: text + (delta.text ?? ""),
        reasoning: reasoning + (delta.reasoning ?? ""),
      };
    } else if (progress) {
      this.progress.set(progress.callId, progress);
    } else if (event) {
      this.#cursor = number(event.seq);
      const isLive = this.#cursor > number(this.attached.lastSeq);
      const endsReply = event.assistantMessage || event.turnFinished;
      if (isLive && endsReply && event.turn === this.preview?.turn) this.preview = null;
      this.progress.delete(event.toolFinished?.result?.callId);
    }
  }
}

/** The session is read again after its events, so the page never repeats the server's fold. */
export function useLiveSession(sessionId) {
  const [, setFrame] = useState(0);
  const journal = useMemo(() => {
    let isDue = false;
    // Deltas come faster than a screen can show them.
    return new LiveJournal(sessionId, () => {
      if (isDue) return;
      isDue = true;
      requestAnimationFrame((time) => {
        isDue = false;
        setFrame(time);
      });
    });
  }, [sessionId]);
  useLayoutEffect(() => {
    const controller = new AbortController();
    journal.follow(controller.signal);
    return () => controller.abort();
  }, [journal]);
  async function readIfBehind(signal) {
    if (journal.lastSeq <= number(journal.attached?.lastSeq)) return null;
    return (await call("GetSession", { sessionId }, signal)).session;
  }
  const read = useLoad(readIfBehind, [journal], { version: journal.lastSeq }).value;
  const isNewer = number(read?.lastSeq) > number(journal.attached?.lastSeq);
  return { journal, session: isNewer ? read : journal.attached };
}
