// Sends, steers and cancels.

import { submit } from "../api/commands.js";
import { useAction } from "../api/hooks.js";
import { html, useRef, useState } from "../html.js";
import { ActionButton, Problem } from "../parts/basics.js";

export function Composer({ session: { id, activeTurn, workflow }, onSent }) {
  const [text, setText] = useState("");
  const { run, busy, error } = useAction();
  const field = useRef();
  const canSteer = activeTurn && !workflow;
  const isBlank = !text.trim();
  function deliver(kind) {
    const input = { text: field.current.value };
    if (!input.text.trim()) return;
    run(async () => {
      await submit(id, { [kind]: { input } });
      setText("");
      onSent();
    });
    field.current.focus();
  }
  // Enter never steers, since a steer withdraws reviews that someone may be about to answer.
  function onKeyDown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    deliver(canSteer && (event.ctrlKey || event.metaKey) ? "steer" : "send");
  }
  const cancel = () => submit(id, { cancel: { turn: activeTurn } });
  return html`<div class="dock">
    <div class="column">
      <${Problem} error=${error} />
      <div class="composer card">
        <textarea ref=${field} rows="1" aria-label="Message" value=${text} readonly=${busy}
          placeholder=${canSteer ? "Steer this turn, or queue the next" : "Send a message"}
          onInput=${(event) => setText(event.currentTarget.value)} onKeyDown=${onKeyDown} />
        <div class="buttons">
          ${activeTurn && html`<${ActionButton} class="plain" action=${cancel}>Cancel turn<//>`}
          ${canSteer &&
          html`<button title="Ctrl+Enter" disabled=${busy || isBlank}
            onClick=${() => deliver("steer")}>Steer</button>`}
          <button class="primary" title="Enter" disabled=${busy || isBlank}
            onClick=${() => deliver("send")}>${activeTurn ? "Queue" : "Send"}</button>
        </div>
      </div>
    </div>
  </div>`;
}
