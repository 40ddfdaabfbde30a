// Finds the sessions that are held up, for the inbox and the head of the list.

import { useLayoutEffect, useMemo, useState } from "../html.js";
import { needsPerson, waitKey } from "../journal/waits.js";
import { call, listPages, stream } from "./connect.js";
import { useLoad } from "./hooks.js";
import { keepWatching } from "./patience.js";

export const POLL_MS = 5000;
export const MOST_SESSIONS = 100;
// A session can have a wait while its other calls run, or while it is paused.
const OPEN_STATUSES = ["WAITING", "RUNNING", "PAUSED"];

/** Gives `{value: {sessions, waits, hasMore}, error, refresh}`. */
export function useAttention() {
  const [version, setVersion] = useState(0);
  const refresh = () => setVersion((last) => last + 1);
  const listed = useLoad(listOpen, [], { everyMs: POLL_MS, version });
  const cannotList = Boolean(listed.error?.isDenial);
  const followed = useFeed(cannotList, version, refresh);
  const { value, error } = cannotList ? followed : listed;
  return { value: value && { ...value, waits: waitsOf(value.sessions) }, error, refresh };
}

async function listOpen(signal) {
  const found = { sessions: [], hasMore: false };
  for (const status of OPEN_STATUSES) {
    // An end user's list would otherwise be brief, and have no waits.
    const request = { status: `SESSION_STATUS_${status}`, pageSize: MOST_SESSIONS, full: true };
    const { items, hasMore } = await listPages("ListSessions", request, "sessions", 1, signal);
    found.sessions.push(...items);
    found.hasMore ||= hasMore;
  }
  return found;
}

/** A reviewer's token cannot list, but the feed tells it of each session that has a wait. */
function useFeed(isWanted, version, refresh) {
  const toldSeqs = useMemo(() => new Map(), []);
  const [feed, setFeed] = useState({});
  useLayoutEffect(() => {
    if (!isWanted) return undefined;
    const controller = new AbortController();
    let cursor = "";
    async function watch(signal) {
      for await (const response of stream("WatchSessions", { cursor, withWaits: true }, signal)) {
        cursor = response.cursor ?? cursor;
        const waiting = response.sessions?.filter((each) => each.waits?.some(needsPerson)) ?? [];
        waiting.forEach((session) => toldSeqs.set(session.id, session.lastSeq));
        if (response.caughtUp) setFeed({ isCaughtUp: true });
        if (waiting.length) refresh();
      }
    }
    keepWatching(watch, (error) => setFeed({ error }), controller.signal);
    return () => controller.abort();
  }, [isWanted]);
  // Until the feed has caught up, an empty list would wrongly say that nothing waits.
  const load = (signal) => feed.isCaughtUp && readWaiting(toldSeqs, signal);
  const read = useLoad(load, [feed.isCaughtUp], { everyMs: POLL_MS, version });
  return feed.isCaughtUp ? read : feed;
}

/** The feed does not tell of a wait's end, so each session is read again until it has none. */
async function readWaiting(toldSeqs, signal) {
  const sessions = [];
  for (const [sessionId, seq] of toldSeqs) {
    if (sessions.length === MOST_SESSIONS) return { sessions, hasMore: true };
    const { session } = await call("GetSession", { sessionId }, signal).catch((error) => {
      if (error.code === "not_found") return {};
      throw error;
    });
    if (session?.waits?.some(needsPerson)) sessions.push(session);
    // The feed may have told of a newer wait during the read.
    else if (toldSeqs.get(sessionId) === seq) toldSeqs.delete(sessionId);
  }
  return { sessions, hasMore: false };
}

/** A child's wait shows in each session above it too. It is listed once, at the topmost. */
function waitsOf(sessions) {
  const depth = (session) => session.parent?.ancestors?.length ?? 0;
  const waits = new Map();
  for (const session of sessions.toSorted((a, b) => depth(a) - depth(b))) {
    for (const wait of session.waits?.filter(needsPerson) ?? []) {
      const key = waitKey(session.id, wait);
      if (!waits.has(key)) waits.set(key, { key, session, wait });
    }
  }
  return [...waits.values()];
}
