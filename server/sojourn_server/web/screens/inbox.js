// Everything that waits for a person.

import { MOST_SESSIONS } from "../api/attention.js";
import { html } from "../html.js";
import { Empty, Loaded } from "../parts/basics.js";
import { WaitCard } from "../parts/wait-card.js";
import { sessionLink, useTitle } from "../routes.js";
import { joined, titleOf } from "../words.js";

export function Inbox({ attention }) {
  useTitle("Inbox");
  // The oldest comes first, so that a new card never pushes another under the pointer.
  const since = ({ session }) => new Date(session.activityTime);
  const card = ({ key, session, wait }) => html`
    <${WaitCard} key=${key} session=${session} wait=${wait} onAnswered=${attention.refresh}>
      <a href=${sessionLink(session.id)}>${titleOf(session)}</a>
      <span>${joined(session.workflow ?? session.agent?.name, session.owner)}</span>
    <//>`;
  const show = ({ waits, hasMore }) => html`
    ${waits.toSorted((a, b) => since(a) - since(b)).map(card)}
    ${!waits.length && !hasMore &&
    html`<${Empty} title="Nothing waits for you">
      <p>Reviews, questions and calls in doubt appear here.</p>
    <//>`}
    ${hasMore &&
    html`<p class="muted">
      This reads ${MOST_SESSIONS} sessions of each status, and there are more.
    </p>`}
  `;
  return html`<div class="page narrow">
    <h1>Inbox</h1>
    <${Loaded} result=${attention}>${show}<//>
  </div>`;
}
