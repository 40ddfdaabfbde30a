// One turn in detail: where its time and money went, what the model was sent, and its events.

import { useLoad } from "../api/hooks.js";
import { html, useMemo } from "../html.js";
import { MOST_TURN_EVENTS, turnReader } from "../journal/events.js";
import { scaleOf, spansOf } from "../journal/spans.js";
import { Empty, Facts, Loaded, Status } from "../parts/basics.js";
import { link } from "../routes.js";
import { brief, cost, count, duration, enumWord, failureText, joined } from "../words.js";
import { number, spending, tokens, when } from "../words.js";
import { EventList } from "./event-log.js";
import { ModelRequest } from "./model-request.js";

export function Turn({ session, journal, seq, query }) {
  const read = useMemo(() => turnReader(session.id, number(seq)), [seq, journal.edition]);
  const result = useLoad(read, [read], { version: journal.lastSeq });
  const linkTo = (chosen) => link(["sessions", session.id, "turn", seq], chosen);
  const show = (turn) =>
    turn.turn
      ? html`<${Details} ...${turn} sessionId=${session.id} query=${query} linkTo=${linkTo} />`
      : html`<${Empty} title="There is no turn at this position" />`;
  return html`<div class="pane">
    <div class="column stack"><${Loaded} result=${result}>${show}<//></div>
  </div>`;
}

function Details({ turn, events, isPartial, sessionId, query, linkTo }) {
  const finished = events.find((event) => event.turnFinished);
  const { status, usage, failure } = finished?.turnFinished.result ?? {};
  const start = Date.parse(events[0].time);
  const end = finished ? Date.parse(finished.time) : Math.max(Date.now(), start);
  // Every turn is queued, mostly for no time at all.
  const spans = spansOf(events).filter(
    (span) => !span.start.turnQueued || span.end?.time !== span.start.time,
  );
  const { place, isShortened } = scaleOf(spans, start, end);
  const row = (span) => html`<${Span} span=${span} place=${place} end=${end} linkTo=${linkTo} />`;
  const said = events[0].turnQueued?.input?.text;
  const figures = [
    ["Duration", duration(end - start) + (finished ? "" : " so far")],
    ["Tokens", usage && tokens(usage)],
    ["Cost", usage && cost(usage)],
  ];
  return html`
    <header>
      <div class="title">
        <h2>Turn ${turn}</h2>
        <${Status} word=${enumWord(status) || "active"} />
      </div>
      <p class="muted">${joined(when(start), brief(said, 300))}</p>
    </header>
    ${failure && html`<p class="problem">${failureText(failure)}</p>`}
    ${isPartial &&
    html`<p class="problem">It is cut at ${count(MOST_TURN_EVENTS)} events each way.</p>`}
    <${Facts} class="figures small" facts=${figures} />
    <h2 class="caption">Timeline${isShortened && ", with long waits drawn shorter"}</h2>
    <ol class="card rows timeline" aria-label="Timeline">
      ${spans.map(row)}
      ${!spans.length && html`<li class="muted">No model or tool worked for this turn.</li>`}
    </ol>
    ${query.request &&
    html`<${ModelRequest} key=${`${query.request} ${query.number}`} sessionId=${sessionId}
      seq=${query.request} which=${query.number} linkTo=${linkTo} />`}
    <h2 class="caption">Events</h2>
    <${EventList} events=${events} />
  `;
}

function Span({ span, place, end, linkTo }) {
  const from = Date.parse(span.start.time);
  const to = span.end ? Date.parse(span.end.time) : end;
  const bar = { left: `${100 * place(from)}%`, right: `${100 - 100 * place(to)}%` };
  const outcome = span.end ? span.outcome : "under way";
  return html`<li>
    <span class="label">
      <span class="gist">${span.label}</span>
      <small>${joined(outcome, spending(span.usage))}</small>
    </span>
    <span class="track"><i class="span-${span.kind}" style=${bar} /></span>
    <small class="length">${duration(to - from)}</small>
    ${span.asksModel && html`<a href=${linkTo({ request: span.start.seq })}>Request</a>`}
  </li>`;
}
