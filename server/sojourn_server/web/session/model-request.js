// What a model was sent, and whether that is known to the byte.

import { fromBase64, stream } from "../api/connect.js";
import { useLoad } from "../api/hooks.js";
import { html, useLayoutEffect, useRef } from "../html.js";
import { Loaded, Status, Tabs } from "../parts/basics.js";
import { Code } from "../parts/code.js";
import { download } from "../parts/files.js";
import { joined, plural } from "../words.js";

const GAPS = {
  REQUEST_GAP_CONTEXT: "What context providers added was not recorded (see record_context).",
  REQUEST_GAP_CREDENTIALS: "Credentials from the config are hidden.",
  REQUEST_GAP_UNCONFIRMED: "It is as planned, and nothing records that it was sent.",
  REQUEST_GAP_REDACTED: "A message has been redacted since.",
  REQUEST_GAP_NO_RECORD: "The call has no record, so today's config stands in.",
  REQUEST_GAP_ENCODER: "This server writes it otherwise than the one that sent it.",
  REQUEST_GAP_UNGUARDED: "The start of a paused reply was not recorded.",
};

async function readRequest(asked, signal) {
  const pieces = [];
  let first;
  for await (const { request } of stream("ReadModelRequest", asked, signal)) {
    first ??= request;
    pieces.push(fromBase64(request.body));
  }
  const body = new Blob(pieces);
  return { ...first, body, text: await body.text() };
}

export function ModelRequest({ sessionId, seq, which, linkTo }) {
  const result = useLoad((signal) => readRequest({ sessionId, seq, number: which }, signal), []);
  const section = useRef();
  useLayoutEffect(() => {
    section.current.scrollIntoView({ block: "nearest" });
  }, [result]);
  function show({ model, purpose, number, count = 1, exact, gaps = [], body, text }) {
    const tries = Array.from({ length: count }, (_, index) => ({
      name: `Try ${index + 1}`,
      href: linkTo({ request: seq, number: index + 1 }),
      isCurrent: index + 1 === number,
    }));
    return html`<div class="card padded">
      <div class="buttons">
        <${Status} word=${exact ? "exact" : "not exact"} tone=${exact ? "good" : "attention"} />
        <span class="gist">${joined(model, purpose, plural(body.size, "byte"))}</span>
        <button onClick=${() => download(body, `request-${seq}.json`)}>Download</button>
      </div>
      ${count > 1 && html`<${Tabs} class="segments" label="Tries" tabs=${tries} />`}
      ${gaps.map((gap) => html`<p class="muted">${GAPS[gap] ?? gap}</p>`)}
      <${Code} text=${text} />
    </div>`;
  }
  return html`<section class="request" ref=${section} aria-label="Request">
    <h2 class="caption">Request</h2>
    <${Loaded} result=${result}>${show}<//>
  </section>`;
}
