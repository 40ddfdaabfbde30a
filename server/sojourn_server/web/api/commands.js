// Calls that change something. Each has an id, so that no retry applies it twice.

import { call } from "./connect.js";
import { pauseAfter } from "./patience.js";

const TRIES = 8;

// A viewer who tries again after an unknown outcome must send the same id again.
const unsettledIds = new Map();

export function submit(sessionId, command, secrets) {
  return once(["Submit", sessionId, command], (id) =>
    call("Submit", { sessionId, command: { ...command, id, secrets } }),
  );
}

export async function createSession(agent) {
  const create = (sessionId) => call("CreateSession", { sessionId, agent: { name: agent } });
  return (await once(["CreateSession", agent], create)).session;
}

export async function forkSession(sessionId, seq) {
  const fork = (newSessionId) => call("ForkSession", { sessionId, seq, newSessionId });
  return (await once(["ForkSession", sessionId, seq], fork)).session;
}

async function once(what, send) {
  const key = JSON.stringify(what);
  const id = unsettledIds.get(key) ?? newId();
  unsettledIds.set(key, id);
  for (let failures = 0; ; failures++) {
    try {
      const response = await send(id);
      unsettledIds.delete(key);
      return response;
    } catch (error) {
      if (error.code !== "unavailable" || failures + 1 === TRIES) throw error;
      await pauseAfter(error, failures);
    }
  }
}

// Browsers offer randomUUID only on loopback and under TLS.
function newId() {
  const bytes = crypto.getRandomValues(new Uint8Array(12));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}
