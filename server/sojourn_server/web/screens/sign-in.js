// Asks for a token, once the server has wanted one.

import { html, useLayoutEffect, useRef } from "../html.js";
import { ActionForm } from "../parts/basics.js";
import { useTitle } from "../routes.js";

export function SignIn({ cause, onToken }) {
  useTitle("Sign in");
  const field = useRef();
  useLayoutEffect(() => field.current.focus(), []);
  // The server's own words are about a header, which the viewer never sees.
  const why = cause?.includes("Bearer") ? "the server does not know it" : cause;
  return html`<main class="sign-in">
    <${ActionForm} class="card" action=${({ token }) => onToken(token.trim())}>
      <img src="ui/icon.svg" alt="" />
      <h1>Sign in to Sojourn</h1>
      <p class="muted">You see and do what your token allows. It stays with this tab.</p>
      <label>
        Token
        <input ref=${field} name="token" type="password" autocomplete="off" required
          pattern="[ -~]+" title="A token has only ASCII characters." />
      </label>
      ${why && html`<p class="problem" role="alert">The token was refused: ${why}.</p>`}
      <button class="primary">Sign in</button>
    <//>
  </main>`;
}
