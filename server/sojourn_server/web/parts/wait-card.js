// One wait that needs a person: what it is about, and the ways to answer it.

import { submit } from "../api/commands.js";
import { readHeldReply } from "../api/held-reply.js";
import { useLoad } from "../api/hooks.js";
import { html, useState } from "../html.js";
import { readEvent } from "../journal/events.js";
import { callOf, reviewed, startOf, waitKind } from "../journal/waits.js";
import { sessionLink } from "../routes.js";
import { number, sentence } from "../words.js";
import { ActionForm, Loaded, Time } from "./basics.js";
import { Code, indented, spelledOut, unquoted } from "./code.js";
import { Attachments } from "./files.js";

const KINDS = {
  review: { Form: Review, title: (wait) => `Review ${reviewed(wait)}` },
  question: { Form: Question, title: () => "Answer a question" },
  reconcile: { Form: Reconcile, title: (wait) => `Did ${callOf(wait)?.name} take effect?` },
  secret: { Form: Secrets, title: (wait) => `Give ${callOf(wait)?.name} its secrets` },
};

export function WaitCard({ session, wait, onAnswered, children: origin }) {
  const { Form, title } = KINDS[waitKind(wait)];
  const [isAnswered, setAnswered] = useState(false);
  const subject = useLoad((signal) => readSubject(session, wait, signal), [session.id, wait.id]);
  async function answer(kind, fields, secrets) {
    await submit(session.id, { [kind]: { waitId: wait.id, ...fields } }, secrets);
    setAnswered(true);
    onAnswered?.();
  }
  const child = wait.childSessionId;
  const { startTime: since, unseen } = subject.value ?? {};
  const isTitleEnough = wait.question || wait.reason === `${callOf(wait)?.name} needs approval`;
  const reason = !isTitleEnough && wait.reason;
  return html`<section class="card wait" aria-label=${title(wait)} inert=${isAnswered}
    onClick=${ignoreSecondClick}>
    <header>
      <h3>${title(wait)}</h3>
      <p class="meta">
        ${origin}
        ${child && html`<a href=${sessionLink(child)}>From a child session</a>`}
        ${since && html`<span>Asked <${Time} time=${since} /></span>`}
        ${wait.expireTime && html`<span>Expires <${Time} time=${wait.expireTime} /></span>`}
      </p>
    </header>
    ${reason && html`<p>${reason}</p>`}
    ${unseen && html`<p class="problem">${unseen}</p>`}
    <${Loaded} result=${subject}>${(value) => html`<${Form} ...${value} answer=${answer} />`}<//>
  </section>`;
}

// By the second click of a double one, the next card may have moved under the pointer.
function ignoreSecondClick(event) {
  if (event.detail > 1) event.preventDefault();
}

/** Nobody should approve what they have not seen, so this finds the whole of it or says why not. */
async function readSubject(session, listed, signal) {
  const { sessionId, seq } = startOf(session.id, listed);
  const unlessRefused = (error) => {
    if (error.isPassing || signal.aborted) throw error;
    return { refusal: sentence(error.message) };
  };
  const start = await readEvent(sessionId, seq, signal).catch(unlessRefused);
  const whole = session.clipped && start?.waitStarted?.wait;
  const wait = whole ? { ...whole, id: listed.id, step: listed.step } : listed;
  const tooLarge = "It is too large for this page. Read and answer it with `sojourn reviews`.";
  const subject = { wait, sessionId, startTime: start?.time };
  if (session.clipped && (!whole || start.wholeBlobId)) return { ...subject, unseen: tooLarge };
  if (wait.review?.stage === "GUARD_STAGE_OUTPUT") {
    const said = await readHeldReply(session.id, wait.id, signal).catch(unlessRefused);
    return { ...subject, said, unseen: said.refusal };
  }
  if (wait.review?.stage === "GUARD_STAGE_INPUT") {
    const position = number(wait.review.subjectSeq);
    const event = await readEvent(sessionId, position, signal).catch(unlessRefused);
    const said = (event.turnQueued ?? event.turnSteered)?.input;
    return { ...subject, said, unseen: event.refusal ?? (event.wholeBlobId && tooLarge) };
  }
  return subject;
}

function Review({ wait: { review }, sessionId, said, unseen, answer }) {
  const [isEditing, setEditing] = useState(false);
  const field = review.stage === "GUARD_STAGE_CHECK" ? "answerJson" : "argumentsJson";
  const json = review.answerJson ?? review.call?.argumentsJson;
  const isText = field === "answerJson" && json?.startsWith('"');
  const shown = json && (isText ? unquoted(json) : spelledOut(indented(json)));
  // A text field changes carriage returns, so a text that has any is edited as a JSON string.
  const editsText = isText && !shown.includes("\r");
  const editable = isText && !editsText ? spelledOut(json) : shown;
  function decide({ comment, edited }, decision) {
    const isEdited = decision === "APPROVE" && isEditing && edited !== editable;
    const edit = isEdited && { [field]: editsText ? JSON.stringify(edited) : edited };
    return answer("review", { decision: `DECISION_${decision}`, comment, ...edit });
  }
  const runs = isEditing ? "Without your edit, it runs" : "It runs";
  // The field is required, because the server takes an empty edit for none.
  return html`<${ActionForm} action=${decide}>
    ${isEditing
      ? html`<textarea name="edited" class="mono" rows="8" aria-label="Edited version"
          defaultValue=${editable} required=${!editsText} />`
      : html`<${Code} text=${said?.text ?? shown} />`}
    <${Attachments} sessionId=${sessionId} attachments=${said?.attachments} />
    ${review.command && html`<${Code} label=${runs} text=${review.command} />`}
    ${review.evidenceJson && html`<${Code} label="Evidence" text=${review.evidenceJson} />`}
    <div class="buttons">
      <input name="comment" aria-label="Comment" placeholder="Comment for the model (optional)"
        autocomplete="off" onKeyDown=${ignoreEnter} />
      ${editable && !unseen &&
      html`<button type="button" onClick=${() => setEditing(!isEditing)}>
        ${isEditing ? "Discard edit" : "Edit"}
      </button>`}
      <button value="DENY" formnovalidate>Deny</button>
      <button value="APPROVE" class="primary" disabled=${Boolean(unseen)}>Approve</button>
    </div>
  <//>`;
}

// Enter would press the first button, and so decide for the viewer.
function ignoreEnter(event) {
  if (event.key === "Enter") event.preventDefault();
}

function Question({ wait: { question }, answer }) {
  const reply = (text) => answer("answer", { text });
  const send = ({ text }, pressed) =>
    pressed === "decline" ? answer("answer", { decline: true }) : reply(text);
  return html`
    <p class="said">${question.text}</p>
    ${question.schemaJson &&
    html`<${Code} label="The answer is JSON that fits this" text=${question.schemaJson} />`}
    ${question.choices &&
    html`<${ActionForm} action=${(_, choice) => reply(choice)}>
      <div class="buttons">
        ${question.choices.map((choice) => html`<button value=${choice}>${choice}</button>`)}
      </div>
    <//>`}
    <${ActionForm} action=${send}>
      <div class="buttons">
        <input name="text" aria-label="Your answer" placeholder="Your answer" autocomplete="off"
          required />
        <button class="primary">Answer</button>
        <button value="decline" formnovalidate>Decline</button>
      </div>
    <//>
  `;
}

function Reconcile({ wait, unseen, answer }) {
  const settle = ({ content }, pressed) =>
    pressed === "retry"
      ? answer("retryTool")
      : answer("toolResult", { content, isError: pressed === "failed" });
  return html`<${ActionForm} action=${settle}>
    ${callOf(wait)?.argumentsJson && html`<${Code} text=${callOf(wait).argumentsJson} />`}
    <div class="buttons">
      <input name="content" aria-label="What happened" placeholder="What happened, for the model"
        autocomplete="off" required onKeyDown=${ignoreEnter} />
      <button value="retry" formnovalidate disabled=${Boolean(unseen)}>Run it again</button>
      <button value="failed">It failed</button>
      <button value="succeeded" class="primary">It succeeded</button>
    </div>
  <//>`;
}

function Secrets({ wait, answer }) {
  return html`<${ActionForm} action=${(secrets) => answer("giveSecrets", {}, secrets)}>
    <${Code} text=${callOf(wait)?.argumentsJson} />
    ${wait.secret.names.map(
      (name) => html`<label>
        ${name}<input name=${name} type="password" autocomplete="off" required />
      </label>`,
    )}
    <div class="buttons end"><button class="primary">Give secrets</button></div>
  <//>`;
}
