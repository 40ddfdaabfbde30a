// One session: its head, why it stands where it does, and the chosen view of it.

import { forkSession, submit } from "../api/commands.js";
import { html, useMemo } from "../html.js";
import { useLiveSession } from "../journal/live.js";
import { standingOf } from "../journal/standing.js";
import { ActionButton, Empty, Problem, Status, Tabs } from "../parts/basics.js";
import { go, link, sessionLink, useTitle } from "../routes.js";
import { enumWord, sentence, spending, titleOf } from "../words.js";
import { EventLog } from "./event-log.js";
import { SaveAsTest } from "./save-as-test.js";
import { Transcript } from "./transcript.js";
import { Tree } from "./tree.js";
import { Turn } from "./turn.js";
import { Workflow } from "./workflow.js";

const MOST_REASONS = 3;
const VIEWS = new Map([
  ["workflow", Workflow],
  ["transcript", Transcript],
  ["tree", Tree],
  ["events", EventLog],
  ["turn", Turn],
]);

export function Session({ id, view: [chosen, seq], query, onAnswered }) {
  const { journal, session } = useLiveSession(id);
  useTitle(session ? titleOf(session) : id);
  const { error } = journal;
  if (error && !(session && error.isPassing)) {
    return html`<${Empty} title="This session cannot be shown">
      <${Problem} error=${error} />
      <p><a href="#/sessions">Go to the sessions</a></p>
    <//>`;
  }
  if (!session) return html`<p class="loading" role="status">Loading…</p>`;
  const names = [...(session.workflow ? ["Workflow"] : []), "Transcript", "Tree", "Events"];
  const view = VIEWS.has(chosen) ? chosen : names[0].toLowerCase();
  const tabs = names.map((name) => ({
    name,
    href: sessionLink(id, name.toLowerCase()),
    isCurrent: name.toLowerCase() === view,
  }));
  if (view === "turn") tabs.push({ name: "Turn", href: location.hash, isCurrent: true });
  return html`<div class="session">
    <header class="session-head">
      <div class="column">
        <${Head} session=${session} />
        <${Standing} session=${session} journal=${journal} view=${view} />
        <${Tabs} label="Views" tabs=${tabs} />
      </div>
    </header>
    <${VIEWS.get(view)} key=${seq} session=${session} journal=${journal} seq=${seq} query=${query}
      onAnswered=${onAnswered} />
  </div>`;
}

function Head({ session }) {
  const { id, agent, owner, workflow, forkedFrom, metadata = {} } = session;
  const status = enumWord(session.status);
  const parent = session.parent?.ancestors?.at(-1);
  const origin = forkedFrom?.sessionId;
  const alike = (filter, text) => html`<a href=${link(["sessions"], filter)}>${text}</a>`;
  const labels = Object.entries(metadata).map((pair) => pair.join("="));
  const fork = async () => go(sessionLink((await forkSession(id)).id));
  return html`
    <div class="page-head">
      <div class="title"><h1>${titleOf(session)}</h1><${Status} word=${status} /></div>
      <div class="buttons">
        ${status === "running" &&
        html`<${ActionButton} action=${() => submit(id, { pause: {} })}>Pause<//>`}
        <${ActionButton} action=${fork}>Fork<//>
        <${SaveAsTest} session=${session} />
      </div>
    </div>
    <p class="meta">
      ${titleOf(session) !== id && html`<span>${id}</span>`}
      ${workflow
        ? html`<span>workflow ${workflow}</span>`
        : agent?.name && alike({ agent: agent.name }, `agent ${agent.name}`)}
      ${!workflow && agent?.profile?.model && html`<span>${agent.profile.model}</span>`}
      ${owner && alike({ owner }, `owner ${owner}`)}
      ${labels.map((label) => alike({ label }, label))}
      ${spending(session.usage) && html`<span>${spending(session.usage)}</span>`}
      ${parent && html`<a href=${sessionLink(parent)}>child of ${parent}</a>`}
      ${origin && html`<a href=${sessionLink(origin)}>fork of ${origin}</a>`}
    </p>
  `;
}

function Standing({ session, journal: { events, error }, view }) {
  const known = useMemo(() => standingOf(session, events), [session, events]);
  const lost = error && `${sentence(error.message)} Reconnecting…`;
  const reasons = lost ? [{ tone: "bad", text: lost }] : known;
  const line = ({ tone, text, remedy, needsPerson }) => html`<li key=${text} class=${tone}>
    <span>${text}</span>
    ${remedy &&
    html`<${ActionButton} class="plain" action=${() => submit(session.id, remedy.command)}>
      ${remedy.label}
    <//>`}
    ${needsPerson && view !== "transcript" &&
    html`<a href=${sessionLink(session.id, "transcript")}>Answer</a>`}
  </li>`;
  const hidden = reasons.length - MOST_REASONS;
  return html`<ul class="standing" aria-label="Standing" aria-live="polite">
    ${reasons.slice(0, MOST_REASONS).map(line)}
    ${hidden > 0 && html`<li class="quiet">And ${hidden} more.</li>`}
  </ul>`;
}
