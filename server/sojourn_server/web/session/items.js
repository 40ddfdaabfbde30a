// The things that a turn is made of: messages, replies, calls and notes.

import { html } from "../html.js";
import { Disclosure, Status } from "../parts/basics.js";
import { Code, spelledOut } from "../parts/code.js";
import { Attachments } from "../parts/files.js";
import { ExternalLink, Markdown } from "../parts/markdown.js";
import { sessionLink } from "../routes.js";
import { brief, duration, enumWord, progressText } from "../words.js";

const PARTS = {
  message: Message,
  reply: Reply,
  call: Call,
  output: ({ json }) => html`<${Code} label="Output" text=${json} />`,
  note: ({ text }) => html`<p class="note">${text}</p>`,
  failure: ({ text }) => html`<p class="problem">${text}</p>`,
};

export function Item({ item: { key, kind, isCut, ...fields }, ...context }) {
  return html`
    <${PARTS[kind]} ...${fields} ...${context} />
    ${isCut && html`<p class="note">This is over 1 MiB, so only its start is shown.</p>`}
  `;
}

function Message({ input, caption, sessionId }) {
  return html`<div class="message">
    ${caption && html`<small>${caption}</small>`}
    ${input.text && html`<p class="said">${input.text}</p>`}
    <${Attachments} sessionId=${sessionId} attachments=${input.attachments} />
  </div>`;
}

export function Reply({ reply: { text, reasoning, sources = [] }, isStreaming }) {
  // Several passages may cite one source.
  const cited = new Map(sources.map((source) => [source.url ?? source.title, source]));
  const source = ({ url, title, quote }) => html`<p class="note">
    Source: <${ExternalLink} href=${url}>${brief(title || url || quote)}<//>
  </p>`;
  return html`<div class="reply" aria-busy=${isStreaming}>
    ${reasoning &&
    html`<${Disclosure} class="reasoning" summary="Reasoning">
      ${() => html`<p class="said">${reasoning}</p>`}
    <//>`}
    ${text && html`<${Markdown} text=${text} />`}
    ${[...cited.values()].map(source)}
  </div>`;
}

function callStatus({ result, startTime, isWaiting }) {
  if (result?.outcome === "TOOL_OUTCOME_PENDING") return isWaiting ? "waiting" : "background";
  if (result) return enumWord(result.outcome) || "ended";
  if (isWaiting) return "waiting";
  return startTime ? "running" : "pending";
}

function Call(props) {
  const { call, result, childSessionId, startTime, endTime, progress, sessionId } = props;
  const took = startTime && endTime && duration(new Date(endTime) - new Date(startTime));
  const summary = html`
    <code>${call.name ?? "An earlier call"}</code>
    <span class="gist mono">${spelledOut(brief(call.argumentsJson))}</span>
    ${took && html`<small>${took}</small>`}
    <${Status} word=${callStatus(props)} />
  `;
  const body = () => html`
    ${call.argumentsJson && html`<${Code} label="Arguments" text=${call.argumentsJson} />`}
    ${result?.content && html`<${Code} label="Result" text=${result.content} />`}
    <${Attachments} sessionId=${sessionId} attachments=${result?.attachments} />
    ${childSessionId && html`<a href=${sessionLink(childSessionId)}>Open the child session</a>`}
  `;
  return html`<div class="call card">
    <${Disclosure} summary=${summary}>${body}<//>
    ${progress &&
    html`<label class="progress">
      ${progress.total > 0 && html`<progress max=${progress.total} value=${progress.done ?? 0} />`}
      ${progressText(progress)}
    </label>`}
  </div>`;
}
