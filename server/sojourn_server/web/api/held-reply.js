// Reads the whole text of a reply that an output guard holds.

import { call, readBytes } from "./connect.js";

const TEXT_TAG = 0x0a;

export async function readHeldReply(sessionId, waitId, signal) {
  const { reply, wholeBlobId: blobId } = await call("GetHeldReply", { sessionId, waitId }, signal);
  if (!blobId) return { text: reply?.text };
  const whole = await readBytes("ReadBlob", { sessionId, blobId }, signal);
  return { text: textOf(new Uint8Array(await whole.arrayBuffer())) };
}

/** In a binary AssistantMessage any text comes first: a tag, a length, and then UTF-8. */
function textOf(bytes) {
  if (bytes[0] !== TEXT_TAG) return "";
  let length = 0;
  let at = 1;
  // Each byte holds seven bits of the length, and its top bit says that another follows.
  do length += (bytes[at] & 0x7f) * 128 ** (at - 1);
  while (bytes[at++] & 0x80);
  return new TextDecoder("utf-8", { ignoreBOM: true }).decode(bytes.subarray(at, at + length));
}
