// A session's family: the sessions above and under it, and their loops.

import { POLL_MS } from "../api/attention.js";
import { submit } from "../api/commands.js";
import { call, listPages } from "../api/connect.js";
import { useLoad } from "../api/hooks.js";
import { html, useState } from "../html.js";
import { ActionButton, DialogButton, Loaded, Status } from "../parts/basics.js";
import { sessionLink } from "../routes.js";
import { awaited, brief, enumWord, joined, loopName, plural, spending, titleOf } from "../words.js";

const PAGE_SIZE = 50;
// Each open branch costs calls, so those of a larger family open only on request.
const MOST_OPEN_SIBLINGS = 8;
const LOOP_CONTROLS = {
  waiting: { "Run now": "runLoop", Pause: "pauseLoop" },
  running: { Pause: "pauseLoop" },
  paused: { Resume: "resumeLoop" },
  interrupted: { Retry: "retryLoop" },
};

export function Tree({ session }) {
  const topId = session.parent?.ancestors?.[0];
  // A token may not reach the parent, and an imported child may have none here.
  const readTop = (signal) => topId && getIfThere(topId, signal);
  const top = useLoad(readTop, [topId], { everyMs: POLL_MS, version: session.lastSeq }).value;
  return html`<div class="pane">
    <div class="column stack">
      <ul class="tree" aria-label="Tree">
        <${Branch} key=${top?.id} session=${top ?? session} current=${session} opensAtOnce />
      </ul>
    </div>
  </div>`;
}

async function getIfThere(sessionId, signal) {
  try {
    return (await call("GetSession", { sessionId }, signal)).session;
  } catch (error) {
    if (error.code === "not_found" || error.isDenial) return null;
    throw error;
  }
}

function Branch({ session: listed, current, opensAtOnce }) {
  const isCurrent = listed.id === current.id;
  const session = isCurrent ? current : listed;
  const [isOpened, setOpened] = useState(false);
  const isOpen = isOpened || opensAtOnce || isCurrent;
  const name = session.workflow ? `workflow ${session.workflow}` : session.agent?.name;
  return html`<li>
    <div class="card node" aria-current=${isCurrent}>
      <a href=${sessionLink(session.id)}>${name ?? session.id}</a>
      <span class="gist">${joined(spending(session.usage), titleOf(session))}</span>
      ${!isOpen && html`<button class="plain" onClick=${() => setOpened(true)}>Expand</button>`}
      <${Status} word=${enumWord(session.status)} />
      ${session.lastResult?.text && html`<p class="gist">${brief(session.lastResult.text)}</p>`}
    </div>
    ${isOpen && html`<${Offspring} session=${session} current=${current} />`}
  </li>`;
}

async function readOffspring(sessionId, pageCount, signal) {
  const pages = (method, request, field) =>
    listPages(method, { ...request, pageSize: PAGE_SIZE }, field, pageCount, signal);
  const loops = await pages("ListLoops", { sessionId }, "loops");
  try {
    const children = await pages("ListSessions", { parentSessionId: sessionId }, "sessions");
    const hasMore = loops.hasMore || children.hasMore;
    return { loops: loops.items, children: children.items.toReversed(), hasMore };
  } catch (error) {
    if (!error.isDenial) throw error;
  }
  const ids = (await getIfThere(sessionId, signal))?.childSessionIds?.slice(0, PAGE_SIZE) ?? [];
  const children = (await Promise.all(ids.map((id) => getIfThere(id, signal)))).filter(Boolean);
  return { loops: loops.items, children, hasMore: loops.hasMore, isOnlyActive: true };
}

function Offspring({ session, current }) {
  const [pageCount, setPageCount] = useState(1);
  // A child at work changes without an event in its parent.
  const refresh = { version: session.lastSeq, everyMs: session.childSessionIds ? POLL_MS : 0 };
  const read = (signal) => readOffspring(session.id, pageCount, signal);
  const result = useLoad(read, [pageCount, refresh.everyMs], refresh);
  function show({ loops, children, hasMore, isOnlyActive }) {
    const branch = (child) => html`<${Branch} key=${child.id} session=${child} current=${current}
      opensAtOnce=${children.length <= MOST_OPEN_SIBLINGS} />`;
    const leaf = (loop) =>
      html`<${Loop} key=${loop.number} sessionId=${session.id} loop=${loop} />`;
    const showMore = () => setPageCount(pageCount + 1);
    const remark = isOnlyActive
      ? "Your token cannot list sessions, so only the children at work are shown."
      : !loops.length && !children.length && "It has no children and no loops.";
    return html`<ul>
      ${loops.map(leaf)}
      ${children.map(branch)}
      ${hasMore && html`<li><button onClick=${showMore}>More</button></li>`}
      ${remark && session === current && html`<li><p class="note">${remark}</p></li>`}
    </ul>`;
  }
  if (!result.value && !result.error && session !== current) return null;
  return html`<${Loaded} result=${result}>${show}<//>`;
}

function Loop({ sessionId, loop }) {
  const status = enumWord(loop.status);
  const controls = LOOP_CONTROLS[status];
  const send = (kind) => () => submit(sessionId, { [kind]: { loop: loop.number } });
  const next = status === "waiting" && awaited(loop.plan, loop.spec?.signalKey);
  const record = joined(plural(loop.iterations, "iteration"), spending(loop.usage));
  const gist = joined(next && `Until ${next}`, loop.reason, brief(loop.spec?.input?.text));
  return html`<li>
    <div class="card node">
      <strong>${loopName(loop)}</strong>
      <span class="gist">${record}</span>
      <${Status} word=${status === "waiting" ? "sleeping" : status} />
      <p class="gist">${gist}</p>
      ${controls &&
      html`<div class="buttons">
        ${Object.entries(controls).map(
          ([label, kind]) => html`<${ActionButton} key=${kind} action=${send(kind)}>${label}<//>`,
        )}
        <${DialogButton} label="Stop" title="Stop this loop" confirm="Stop"
          action=${send("stopLoop")}>
          <p>Its iteration is cancelled, and the loop cannot be started again.</p>
        <//>
      </div>`}
    </div>
  </li>`;
}
