// Attachments and downloads. None of them can become a page of this origin.

import { readBytes } from "../api/connect.js";
import { useLoad } from "../api/hooks.js";
import { html } from "../html.js";
import { compact, number } from "../words.js";
import { ActionButton } from "./basics.js";

// SVG is left out because it can hold scripts.
const PICTURE_TYPES = ["image/png", "image/jpeg", "image/gif", "image/webp"];
const LARGEST_PICTURE_BYTES = 4 * 1024 * 1024;
const URL_LIFE_MS = 60_000;

/** A blob's URL has this origin, so it gets a type that no browser will show. */
export function download(data, name) {
  const href = URL.createObjectURL(new Blob([data], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), URL_LIFE_MS);
}

export function Attachments({ sessionId, attachments }) {
  if (!attachments) return null;
  return html`<div class="attachments">
    ${attachments.map((file) => html`<${Attachment} sessionId=${sessionId} file=${file} />`)}
  </div>`;
}

function Attachment({ sessionId, file: { blobId, mediaType, name, size } }) {
  const read = (signal) => readBytes("ReadBlob", { sessionId, blobId }, signal);
  const isPicture = PICTURE_TYPES.includes(mediaType) && number(size) <= LARGEST_PICTURE_BYTES;
  const loadPicture = async (signal) => isPicture && dataUrl(await read(signal), mediaType);
  const picture = useLoad(loadPicture, [sessionId, blobId]).value;
  return html`<${ActionButton} action=${async () => download(await read(), name || "attachment")}>
    ${picture && html`<img src=${picture} alt="" />`}
    ${name || mediaType} <small>${compact(size)} bytes</small>
  <//>`;
}

/** Unlike a blob's URL, this has no origin, even in a tab of its own. */
function dataUrl(data, type) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(new Blob([data], { type }));
  });
}
