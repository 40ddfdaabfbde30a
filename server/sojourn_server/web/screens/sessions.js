// The list of sessions, with those that need attention first.

import { POLL_MS } from "../api/attention.js";
import { createSession } from "../api/commands.js";
import { listPages } from "../api/connect.js";
import { useLoad } from "../api/hooks.js";
import { html, useState } from "../html.js";
import { standingOf } from "../journal/standing.js";
import { ActionForm, DialogButton, Empty, Loaded, Status, Time } from "../parts/basics.js";
import { go, link, sessionLink, useTitle } from "../routes.js";
import { brief, enumWord, joined, plural, spending, titleOf } from "../words.js";
import { Filters, requestOf } from "./filters.js";

const PAGE_SIZE = 50;
const MOST_HELD_UP = 8;

export function Sessions({ query, attention }) {
  useTitle("Sessions");
  const key = JSON.stringify(query);
  return html`<div class="page">
    <header class="page-head"><h1>Sessions</h1><${NewSession} /></header>
    <${Filters} query=${query} />
    <${Listing} key=${key} query=${query} attended=${attention.value} />
  </div>`;
}

function NewSession() {
  const create = async ({ agent }) => go(sessionLink((await createSession(agent)).id));
  return html`<${DialogButton} label="New session" title="New session" confirm="Create"
    class="primary" action=${create}>
    <label>Agent<input name="agent" defaultValue="default" required /></label>
    <p class="muted">Its name in the server's config.</p>
  <//>`;
}

async function find(query, pageCount, signal) {
  const request = { ...requestOf(query), pageSize: PAGE_SIZE };
  if (query.q) {
    request.query = query.q;
    return listPages("SearchSessions", request, "matches", pageCount, signal);
  }
  request.full = Boolean(request.owner);
  const found = await listPages("ListSessions", request, "sessions", pageCount, signal);
  return { ...found, items: found.items.map((session) => ({ session })) };
}

function needsAttention(session) {
  return standingOf(session).some(({ tone }) => tone === "attention" || tone === "bad");
}

function Listing({ query, attended }) {
  const [pageCount, setPageCount] = useState(1);
  // A search reads journals, which is too much work to repeat unasked.
  const everyMs = query.q ? 0 : POLL_MS * pageCount;
  const result = useLoad((signal) => find(query, pageCount, signal), [pageCount], { everyMs });
  if (result.error?.isDenial) {
    return html`<${OpenById} cause=${result.error.message} hasInbox=${Boolean(attended)} />`;
  }
  const open = attended?.sessions ?? [];
  const isFiltered = Object.keys(query).length > 0;
  function show({ items, hasMore }) {
    // A child shows under its parent, which has its waits too.
    const rows = isFiltered ? items : items.filter(({ session }) => !session.parent);
    const known = new Map([...open, ...rows.map((row) => row.session)].map((s) => [s.id, s]));
    const heldUp = [...known.values()].filter((each) => !each.parent && needsAttention(each));
    const first = isFiltered ? [] : heldUp.slice(0, MOST_HELD_UP);
    const rest = rows.filter(({ session }) => !first.includes(session));
    return html`
      <${Rows} title="Needs attention" rows=${first.map((session) => ({ session }))} />
      <${Rows} title=${isFiltered ? "Matches" : "Recent"} rows=${rest} />
      ${!first.length && !rest.length && !hasMore && html`<${NoSessions} query=${query} />`}
      ${hasMore &&
      html`<button class="more" onClick=${() => setPageCount(pageCount + 1)}>
        ${query.q ? "Search older sessions" : "Show older sessions"}
      </button>`}
    `;
  }
  return html`<${Loaded} result=${result}>${show}<//>`;
}

function NoSessions({ query }) {
  if (!Object.keys(query).length) {
    return html`<${Empty} title="No sessions yet">
      <p>Start one with “New session”, or from any client. It appears here.</p>
    <//>`;
  }
  return html`<${Empty} title="No session matches">
    ${query.q && html`<p><a href=${sessionLink(query.q)}>Open “${query.q}” as an id</a></p>`}
    <p><a href="#/sessions">Clear the filters</a></p>
  <//>`;
}

function OpenById({ cause, hasInbox }) {
  return html`<${Empty} title="Your token cannot list sessions">
    <p>The server says: ${cause}. You can still open a session whose id you know.</p>
    ${hasInbox && html`<a href=${link(["inbox"])}>See what waits for you</a>`}
    <${ActionForm} action=${({ id }) => go(sessionLink(id.trim()))}>
      <div class="buttons">
        <input name="id" aria-label="Session id" placeholder="Session id" required />
        <button>Open</button>
      </div>
    <//>
  <//>`;
}

function Rows({ title, rows }) {
  if (!rows.length) return null;
  return html`<section aria-label=${title}>
    <h2 class="caption">${title}</h2>
    <ul class="card rows">
      ${rows.map((row) => html`<${Row} key=${row.session.id} ...${row} />`)}
    </ul>
  </section>`;
}

function Row({ session, hit }) {
  const href = hit?.turn ? sessionLink(session.id, "turn", hit.seq) : sessionLink(session.id);
  const kind = session.workflow ? `workflow ${session.workflow}` : session.agent?.name;
  const loops = session.loops && plural(session.loops.length, "loop");
  return html`<li>
    <a class="row" href=${href}>
      <${Status} word=${enumWord(session.status)} />
      <strong>${titleOf(session)}</strong>
      <span class="about">${joined(kind, session.owner, loops, spending(session.usage))}</span>
      <span class="gist">${brief(hit ? `${hit.role}: ${hit.snippet}` : gistOf(session))}</span>
      <${Time} time=${hit?.time ?? session.activityTime} />
    </a>
  </li>`;
}

function gistOf(session) {
  if (session.brief) return "";
  const isIdle = session.status === "SESSION_STATUS_FINISHED" && !session.loops;
  const answer = isIdle && !session.workflow && session.lastResult?.text;
  return answer ? answer.replace(/[*`#|]/g, "") : standingOf(session)[0].text;
}
