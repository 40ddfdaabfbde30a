// The Connect protocol in JSON: one call, or one stream.

import { currentToken, tokenEvents } from "./token.js";

const SERVICE = "sojourn.v1.SessionService";
const HEAD_BYTES = 5;
const END_OF_STREAM = 2;

/** A call that the server refused, or that did not reach it. */
export class Refusal extends Error {
  constructor({ code, message, details = [] }) {
    super(message);
    const detail = (name) => details.find((each) => each.debug?.[name])?.debug[name];
    this.code = code;
    this.reason = detail("reason") ?? "";
    this.retrySeconds = parseFloat(detail("retryDelay") ?? 0);
  }

  /** Whether the same call may succeed later. */
  get isPassing() {
    return ["unavailable", "canceled"].includes(this.code) || this.retrySeconds > 0;
  }

  get isDenial() {
    return this.code === "permission_denied";
  }
}

export async function call(method, request, signal) {
  const response = await post(method, "application/json", JSON.stringify(request), signal);
  return response.json().catch(connectionLost);
}

export async function* stream(method, request, signal) {
  const response = await post(method, "application/connect+json", enveloped(request), signal);
  for await (const { flags, message } of envelopes(response.body.getReader())) {
    if (flags !== END_OF_STREAM) yield message;
    else if (message.error) throw refusal(message.error);
    else return;
  }
}

/** Gives the items of up to `pageCount` pages, and says whether there are more. */
export async function listPages(method, request, field, pageCount, signal) {
  const items = [];
  let pageToken = "";
  do {
    const page = await call(method, { ...request, pageToken }, signal);
    items.push(...(page[field] ?? []));
    pageToken = page.nextPageToken;
  } while (pageToken && --pageCount > 0);
  return { items, hasMore: Boolean(pageToken) };
}

export function fromBase64(text = "") {
  return Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
}

/** Joins a stream whose responses each have a piece of `data`. */
export async function readBytes(method, request, signal) {
  const pieces = [];
  for await (const { data } of stream(method, request, signal)) pieces.push(fromBase64(data));
  return new Blob(pieces);
}

async function post(method, mediaType, body, signal) {
  const headers = { "Content-Type": mediaType, "Connect-Protocol-Version": "1" };
  if (currentToken()) headers.Authorization = `Bearer ${currentToken()}`;
  const options = { method: "POST", headers, body, signal };
  const response = await fetch(`${SERVICE}/${method}`, options).catch(connectionLost);
  if (response.ok) return response;
  const error = await response.json().catch(() => null);
  if (typeof error?.code === "string") throw refusal(error);
  // Only a proxy answers in another form.
  const code = response.status >= 500 ? "unavailable" : "unknown";
  throw new Refusal({ code, message: `a proxy answered with the status ${response.status}` });
}

function refusal(error) {
  if (error.code === "unauthenticated") {
    tokenEvents.dispatchEvent(new CustomEvent("refused", { detail: error.message }));
  }
  return new Refusal(error);
}

function connectionLost(error) {
  if (error?.name === "AbortError") throw error;
  throw new Refusal({ code: "unavailable", message: "the server does not answer" });
}

function enveloped(message) {
  const body = new TextEncoder().encode(JSON.stringify(message));
  const envelope = new Uint8Array(HEAD_BYTES + body.length);
  new DataView(envelope.buffer).setUint32(1, body.length);
  envelope.set(body, HEAD_BYTES);
  return envelope;
}

async function* envelopes(reader) {
  let unread = new Uint8Array();
  async function take(size) {
    const taken = new Uint8Array(size);
    for (let filled = 0; filled < size; ) {
      if (!unread.length) unread = (await reader.read().catch(connectionLost)).value;
      if (!unread) connectionLost();
      const piece = unread.subarray(0, size - filled);
      taken.set(piece, filled);
      filled += piece.length;
      unread = unread.subarray(piece.length);
    }
    return taken;
  }
  while (true) {
    const head = new DataView((await take(HEAD_BYTES)).buffer);
    const text = new TextDecoder().decode(await take(head.getUint32(1)));
    yield { flags: head.getUint8(0), message: JSON.parse(text) };
  }
}
