// The search and the filters of the list. They live in its link.

import { html, useState } from "../html.js";
import { go, link } from "../routes.js";

const byStatus = (status) => ({ status: `SESSION_STATUS_${status}` });
const SHOWN = new Map([
  ["", ["All sessions", {}]],
  ["waiting", ["Waiting", byStatus("WAITING")]],
  ["running", ["Running", byStatus("RUNNING")]],
  ["paused", ["Paused", byStatus("PAUSED")]],
  ["finished", ["Finished", byStatus("FINISHED")]],
  ["error", ["Last turn failed", byStatus("ERROR")]],
  ["failure", ["Any turn failed", { failure: "any" }]],
  ["bad", ["Rated bad", { feedback: "FEEDBACK_FILTER_BAD" }]],
  ["workflows", ["Workflows", { workflows: true }]],
  ["loops", ["With loops", { withLoops: true }]],
]);
const FIELDS = { agent: "Agent", owner: "Owner", label: "label=value" };

export function requestOf({ show = "", agent, owner, label }) {
  const [key, ...value] = label?.split("=") ?? [];
  const metadata = label && { [key]: value.join("=") };
  return { ...SHOWN.get(show)?.[1], agent, owner, metadata };
}

export function Filters({ query }) {
  const [isExpanded, setExpanded] = useState(false);
  const showsFields = isExpanded || Object.keys(FIELDS).some((name) => query[name]);
  function apply(event) {
    event.preventDefault();
    go(link(["sessions"], Object.fromEntries(new FormData(event.currentTarget))));
  }
  const field = ([name, label]) =>
    html`<${Field} name=${name} label=${label} applied=${query[name]} />`;
  return html`<form class="filters" role="search" onSubmit=${apply}>
    <${Field} name="q" type="search" label="Search what was said" applied=${query.q} />
    <select name="show" aria-label="Show" value=${query.show ?? ""}
      onChange=${(event) => event.currentTarget.form.requestSubmit()}>
      ${[...SHOWN].map(([value, [name]]) => html`<option value=${value}>${name}</option>`)}
    </select>
    ${showsFields
      ? Object.entries(FIELDS).map(field)
      : html`<button type="button" onClick=${() => setExpanded(true)}>More filters</button>`}
    <button>Search</button>
  </form>`;
}

/** It keeps what is typed through the list's refreshes, and follows the link when that changes. */
function Field({ label, applied = "", ...attributes }) {
  const [draft, setDraft] = useState({});
  if (draft.applied !== applied) setDraft({ applied, text: applied });
  return html`<input ...${attributes} aria-label=${label} placeholder=${label} value=${draft.text}
    onInput=${(event) => setDraft({ applied, text: event.currentTarget.value })} />`;
}
