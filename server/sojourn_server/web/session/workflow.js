// A workflow as a live graph, beside the details of one step.

import { call } from "../api/connect.js";
import { useLoad } from "../api/hooks.js";
import { html, useState } from "../html.js";
import { waitText } from "../journal/waits.js";
import { Loaded, Status } from "../parts/basics.js";
import { Code, unquoted } from "../parts/code.js";
import { link, sessionLink } from "../routes.js";
import { enumWord, failureText, joined, sentence } from "../words.js";
import { Graph } from "./graph.js";

const ITEMS_AT_ONCE = 50;
// With no step chosen, the one that most needs looking at is shown.
const BY_URGENCY = ["failed", "held", "waiting", "checking", "running"];

export function Workflow({ session, journal, query }) {
  const read = (signal) => call("GetWorkflow", { sessionId: session.id }, signal);
  const result = useLoad(read, [session.id], { version: journal.lastSeq });
  const linkTo = (step) => link(["sessions", session.id, "workflow"], { step });
  function show({ workflow }) {
    const { steps = [], mapItems = [], waits = [], inputJson, clipped } = workflow;
    const output = workflow.result?.outputJson;
    const withStatus = (status) => steps.find((each) => enumWord(each.status) === status);
    const step =
      [...steps, ...mapItems].find(({ name }) => name === query.step) ??
      BY_URGENCY.map(withStatus).find(Boolean) ??
      steps.at(-1);
    const isUnder = (name) => name?.startsWith(`${step.name}.`);
    const ownWaits = waits.filter((wait) => wait.step === step.name || isUnder(wait.step));
    return html`
      <div class="workflow">
        <${Graph} steps=${steps} chosen=${step.name.split(".")[0]} linkTo=${linkTo} />
        <${Step} key=${step.name} step=${step} waits=${ownWaits} linkTo=${linkTo}
          items=${mapItems.filter(({ name }) => isUnder(name))} />
      </div>
      ${inputJson && html`<${Code} label="The workflow's input" text=${inputJson} />`}
      ${output && html`<${Code} label="The workflow's output" text=${unquoted(output)} />`}
      ${clipped && html`<p class="muted">It is large, so long texts and lists are cut.</p>`}
    `;
  }
  return html`<div class="pane">
    <div class="column stack"><${Loaded} result=${result}>${show}<//></div>
  </div>`;
}

function Step({ step, items, waits, linkTo }) {
  const [itemLimit, setItemLimit] = useState(ITEMS_AT_ONCE);
  const item = ({ name, status }) => html`<div class="buttons apart">
    <a href=${linkTo(name)}>${name}</a><${Status} word=${enumWord(status)} />
  </div>`;
  const who = step.participant ? `Participant ${step.participant}` : "A call";
  return html`<section class="card padded" aria-label="Step ${step.name}">
    <header>
      <div class="title"><h2>${step.name}</h2><${Status} word=${enumWord(step.status)} /></div>
      <p class="muted">${joined(who, step.after && `after ${step.after.join(", ")}`)}</p>
    </header>
    ${waits.map((wait) => html`<p>${waitText(wait)}</p>`)}
    ${step.failure && html`<p class="problem">${failureText(step.failure)}</p>`}
    ${step.skipReason && html`<p>${sentence(step.skipReason)}</p>`}
    ${step.attempts?.map((attempt) => html`<${Attempt} ...${attempt} />`)}
    ${items.slice(0, itemLimit).map(item)}
    ${items.length > itemLimit &&
    html`<button onClick=${() => setItemLimit(itemLimit + ITEMS_AT_ONCE)}>More items</button>`}
    ${step.outputJson && html`<${Code} label="Output" text=${unquoted(step.outputJson)} />`}
  </section>`;
}

function Attempt({ number, childSessionId, citations = [], verdicts = [], feedback, answerJson }) {
  const verdict = (each) => html`<p>
    <${Status} word=${each.passed ? "passed" : "failed"} /> ${joined(each.check, each.feedback)}
  </p>`;
  const isExplained = verdicts.some((each) => !each.passed);
  return html`<div class="attempt">
    <div class="buttons apart">
      <h3>Attempt ${number}</h3>
      ${childSessionId && html`<a href=${sessionLink(childSessionId)}>Transcript</a>`}
    </div>
    ${citations.map((each) => html`<p class="muted">Cites ${each.detail ?? each.provider}</p>`)}
    ${verdicts.map(verdict)}
    ${feedback && !isExplained && html`<p>${feedback}</p>`}
    ${answerJson && html`<${Code} text=${unquoted(answerJson)} />`}
  </div>`;
}
