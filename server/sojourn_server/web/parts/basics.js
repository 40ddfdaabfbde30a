// Small parts that every screen uses.

import { useAction } from "../api/hooks.js";
import { html, useLayoutEffect, useRef, useState } from "../html.js";
import { capitalized, fromNow, sentence, when } from "../words.js";

const TONES = {
  active: ["running", "active", "checking", "background"],
  attention: ["waiting", "paused", "held", "unknown"],
  good: ["completed", "succeeded", "passed"],
  bad: ["error", "failed", "interrupted", "denied"],
};

export const toneOf = (word) =>
  Object.keys(TONES).find((tone) => TONES[tone].includes(word)) ?? "quiet";

export function Status({ word, tone = toneOf(word) }) {
  return html`<span class="status ${tone}">${capitalized(word)}</span>`;
}

export function Time({ time }) {
  return time && html`<time datetime=${time} title=${when(time)}>${fromNow(time)}</time>`;
}

export function Empty({ title, children }) {
  return html`<div class="empty"><h2>${title}</h2>${children}</div>`;
}

export function Problem({ error }) {
  if (!error) return null;
  const lead = error.isDenial ? "Your token cannot do this. " : "";
  return html`<p class="problem" role="alert">${lead}${sentence(error.message)}</p>`;
}

/** Shows a result of `useLoad`. A value that could not be refreshed stays, under the cause. */
export function Loaded({ result: { value, error }, children: show }) {
  if (value === undefined && !error) return html`<p class="loading" role="status">Loading…</p>`;
  return html`<${Problem} error=${error} />${value !== undefined && show(value)}`;
}

export function ActionButton({ action, children, ...attributes }) {
  const { run, busy, error } = useAction();
  // By the second click of a double one, the button may stand for the next turn or session.
  const onClick = (event) => event.detail > 1 || run(action);
  return html`
    <button type="button" ...${attributes} disabled=${busy} onClick=${onClick}>
      ${children}
    </button>
    <${Problem} error=${error} />
  `;
}

/** `action` gets the fields by name, and the value of the button that was pressed. */
export function ActionForm({ action, children, ...attributes }) {
  const { run, busy, error } = useAction();
  function onSubmit(event) {
    event.preventDefault();
    const fields = Object.fromEntries(new FormData(event.currentTarget));
    run(() => action(fields, event.submitter?.value));
  }
  return html`<form ...${attributes} onSubmit=${onSubmit}>
    <fieldset disabled=${busy}>${children}</fieldset>
    <${Problem} error=${error} />
  </form>`;
}

export function Dialog({ title, confirm, action, onClose, children }) {
  const dialog = useRef();
  useLayoutEffect(() => dialog.current.showModal(), []);
  const close = () => dialog.current?.close();
  return html`<dialog ref=${dialog} aria-label=${title} onClose=${onClose}>
    <${ActionForm} action=${(fields) => action(fields).then(close)}>
      <h2>${title}</h2>
      ${children}
      <div class="buttons end">
        <button type="button" onClick=${close}>Close</button>
        <button class="primary">${confirm}</button>
      </div>
    <//>
  </dialog>`;
}

export function DialogButton({ label, class: kind, ...dialog }) {
  const [isOpen, setOpen] = useState(false);
  return html`
    <button type="button" class=${kind} onClick=${() => setOpen(true)}>${label}</button>
    ${isOpen && html`<${Dialog} ...${dialog} onClose=${() => setOpen(false)} />`}
  `;
}

/** Its body is made only while it is open, so a long list of these stays quick. */
export function Disclosure({ summary, children: body, ...attributes }) {
  const [isOpen, setOpen] = useState(false);
  return html`<details ...${attributes} onToggle=${(event) => setOpen(event.currentTarget.open)}>
    <summary>${summary}</summary>
    ${isOpen && html`<div class="disclosed">${body()}</div>`}
  </details>`;
}

export function Facts({ facts, ...attributes }) {
  const known = facts.filter(([, value]) => value);
  return html`<dl ...${attributes}>
    ${known.map(([name, value]) => html`<div><dt>${name}</dt><dd>${value}</dd></div>`)}
  </dl>`;
}

export function Tabs({ label, tabs, class: kind = "tabs" }) {
  return html`<nav class=${kind} aria-label=${label}>
    ${tabs.map(
      ({ name, href, isCurrent }) =>
        html`<a href=${href} aria-current=${isCurrent ? "page" : null}>${name}</a>`,
    )}
  </nav>`;
}
