// The conversation, as it happens.

import { forkSession, submit } from "../api/commands.js";
import { html, useMemo, useRef } from "../html.js";
import { blocksOf, turnStatus } from "../journal/turns.js";
import { callOf, needsPerson } from "../journal/waits.js";
import { ActionButton, DialogButton, Empty } from "../parts/basics.js";
import { WaitCard } from "../parts/wait-card.js";
import { go, sessionLink } from "../routes.js";
import { duration, joined, spending } from "../words.js";
import { Composer } from "./composer.js";
import { Item, Reply } from "./items.js";

export function Transcript({ session, journal, onAnswered }) {
  const pane = useRef();
  const blocks = useMemo(() => blocksOf(journal.events), [journal.events]);
  const waitCard = (wait) =>
    html`<${WaitCard} key=${wait.id} session=${session} wait=${wait} onAnswered=${onAnswered} />`;
  return html`
    <div class="pane from-end" ref=${pane}>
      <div class="column transcript" role="log" aria-label="Transcript" aria-live="off">
        ${journal.hasEarlier &&
        html`<${ActionButton} class="more" action=${() => journal.loadEarlier()}>Show earlier<//>`}
        ${blocks.map(
          (block) => html`<${Block} key=${block.number ?? `at ${block.seq}`} block=${block}
            session=${session} journal=${journal} />`,
        )}
        ${!blocks.length && !journal.hasEarlier && html`<${Empty} title="No messages yet" />`}
        ${session.waits?.filter(needsPerson).map(waitCard)}
      </div>
    </div>
    <${Composer} session=${session} onSent=${() => pane.current?.scrollTo(0, 0)} />
  `;
}

function Block({ block, session, journal }) {
  const { preview, progress } = journal;
  const isOpen = !block.finished || block.items.some((item) => progress.has(item.call?.id));
  const isStreaming = preview && preview.turn === block.number;
  const ownWaits = session.waits?.filter((wait) => !wait.childSessionId) ?? [];
  const draw = () => html`<article class=${block.isRewound ? "turn rewound" : "turn"}>
    ${block.items.map(
      (item) => html`<${Item} key=${item.key} item=${item} sessionId=${session.id}
        progress=${progress.get(item.call?.id)}
        isWaiting=${item.call && ownWaits.some((wait) => callOf(wait)?.id === item.call.id)} />`,
    )}
    ${isStreaming && html`<${Reply} reply=${preview} isStreaming />`}
    ${block.number && html`<${TurnFoot} block=${block} session=${session} />`}
  </article>`;
  // A turn that has ended is not drawn again for each delta of a later one.
  return useMemo(draw, [block, session, isOpen && {}]);
}

function TurnFoot({ block, session }) {
  const { number, queued, finished, isRewound } = block;
  const isQueued = session.queuedTurns?.includes(number);
  const status = turnStatus(block);
  const facts = joined(
    isQueued && "queued",
    isRewound && "rewound",
    status !== "completed" && status,
    queued && finished && duration(new Date(finished.time) - new Date(queued.time)),
    spending(finished?.turnFinished.result?.usage),
  );
  const fork = async () => go(sessionLink((await forkSession(session.id, finished.seq)).id));
  const cancel = () => submit(session.id, { cancel: { turn: number } });
  const canRewind = !isRewound && !isQueued && !session.parent && !session.workflow;
  return html`<footer>
    <a href=${sessionLink(session.id, "turn", block.seq)}>Turn ${number}</a>
    <span>${facts}</span>
    <span class="actions">
      ${isQueued && html`<${ActionButton} class="plain" action=${cancel}>Cancel<//>`}
      ${canRewind && html`<${Rewind} sessionId=${session.id} block=${block} />`}
      ${finished && html`<${ActionButton} class="plain" action=${fork}>Fork here<//>`}
    </span>
  </footer>`;
}

function Rewind({ sessionId, block: { number, queued } }) {
  const { input, loop, callId } = queued?.turnQueued ?? {};
  const canEdit = input && !loop && !callId && !queued.wholeBlobId;
  function replacementFor(text) {
    if (!text?.trim()) return {};
    if (text === input.text) return { regenerate: true };
    const files = input.attachments?.map(({ blobId, mediaType, name }) => ({
      blobId,
      mediaType,
      name,
    }));
    return { input: { text, attachments: files } };
  }
  const rewind = ({ text }) =>
    submit(sessionId, { rewind: { turn: number, ...replacementFor(text) } });
  return html`<${DialogButton} class="plain" label="Rewind" title="Rewind to before turn ${number}"
    confirm="Rewind" action=${rewind}>
    <p>This turn and all later ones leave the conversation. Calls that have run are not undone.</p>
    ${canEdit &&
    html`
      <label>Then send<textarea name="text" rows="4" defaultValue=${input.text} /></label>
      <p class="muted">Keep it to regenerate the reply, edit it, or clear it to send nothing.</p>
    `}
  <//>`;
}
