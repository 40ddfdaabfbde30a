// The journal as it is.

import { html, useMemo } from "../html.js";
import { kindOf } from "../journal/events.js";
import { ActionButton, Disclosure } from "../parts/basics.js";
import { Code } from "../parts/code.js";
import { clockTime, joined, when } from "../words.js";

const schemaName = (kind) => kind.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`);

export function EventLog({ journal }) {
  return html`<div class="pane">
    <div class="column stack">
      <h2 class="caption">Newest first</h2>
      <${EventList} events=${journal.events} isReversed />
      ${journal.hasEarlier &&
      html`<${ActionButton} class="more" action=${() => journal.loadEarlier()}>Show earlier<//>`}
    </div>
  </div>`;
}

export function EventList({ events, isReversed }) {
  function row(event) {
    const summary = html`
      <small class="seq">${event.seq}</small>
      <code>${schemaName(kindOf(event)) || "(not shown to you)"}</code>
      <span class="gist">${joined(event.turn && `turn ${event.turn}`, event.actor)}</span>
      ${event.time && html`<small title=${when(event.time)}>${clockTime(event.time)}</small>`}
    `;
    return html`<li key=${event.seq}>
      <${Disclosure} summary=${summary}>${() => html`<${Code} text=${JSON.stringify(event)} />`}<//>
    </li>`;
  }
  const rows = useMemo(() => (isReversed ? events.toReversed() : events).map(row), [events]);
  return html`<ol class="card rows events" aria-label="Events">${rows}</ol>`;
}
