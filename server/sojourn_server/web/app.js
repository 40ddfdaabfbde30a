// The frame around the screens, and the choice of screen.

import { useAttention } from "./api/attention.js";
import { currentToken, setToken, tokenEvents } from "./api/token.js";
import { html, useErrorBoundary, useLayoutEffect, useRef, useState } from "./html.js";
import { Empty, Problem, Tabs } from "./parts/basics.js";
import { link, useRoute } from "./routes.js";
import { Inbox } from "./screens/inbox.js";
import { Sessions } from "./screens/sessions.js";
import { SignIn } from "./screens/sign-in.js";
import { Usage } from "./screens/usage.js";
import { Session } from "./session/session.js";
import { render } from "./vendor/preact.js";

function App() {
  const [refusal, setRefusal] = useState(null);
  useLayoutEffect(() => {
    tokenEvents.addEventListener("refused", ({ detail }) => {
      setRefusal({ cause: currentToken() && detail });
    });
  }, []);
  function signIn(token) {
    setToken(token);
    setRefusal(null);
  }
  function signOut() {
    setToken("");
    setRefusal({});
  }
  if (refusal) return html`<${SignIn} cause=${refusal.cause} onToken=${signIn} />`;
  return html`<${Frame} onSignOut=${signOut} />`;
}

function Frame({ onSignOut }) {
  const { parts, query } = useRoute();
  const attention = useAttention();
  const [section = "sessions", sessionId] = parts;
  const place = JSON.stringify([section, sessionId]);
  const main = useRef();
  // As after a real navigation, the keyboard begins at the top of the new screen.
  useLayoutEffect(() => main.current.focus(), [place]);
  const waitCount = attention.value?.waits.length;
  const badge = waitCount > 0 && html`<span class="badge">${waitCount}</span>`;
  const tab = (id, name) => ({ name, href: link([id]), isCurrent: id === section });
  const tabs = [tab("sessions", "Sessions"), tab("inbox", ["Inbox", badge]), tab("usage", "Usage")];
  return html`
    <header class="top">
      <a class="brand" href="#/" aria-label="Sojourn">
        <img src="ui/icon.svg" alt="" /><span>Sojourn</span>
      </a>
      <${Tabs} label="Main" class="pills" tabs=${tabs} />
      ${currentToken() && html`<button class="plain" onClick=${onSignOut}>Sign out</button>`}
    </header>
    <main key=${place} ref=${main} tabindex="-1">
      <${Screen} parts=${parts} query=${query} attention=${attention} />
    </main>
  `;
}

function Screen({ parts: [section = "sessions", sessionId, ...view], query, attention }) {
  const [error] = useErrorBoundary(console.error);
  if (error) {
    return html`<${Empty} title="The inspector cannot show this"><${Problem} error=${error} /><//>`;
  }
  if (section === "sessions" && sessionId) {
    return html`<${Session} id=${sessionId} view=${view} query=${query}
      onAnswered=${attention.refresh} />`;
  }
  if (section === "sessions") return html`<${Sessions} query=${query} attention=${attention} />`;
  if (section === "inbox") return html`<${Inbox} attention=${attention} />`;
  if (section === "usage") return html`<${Usage} query=${query} />`;
  return html`<${Empty} title="There is no such page"><a href="#/">Go to the sessions</a><//>`;
}

render(html`<${App} />`, document.body);
