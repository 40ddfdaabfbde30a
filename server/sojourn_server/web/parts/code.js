// Shows arguments, results and requests exactly as they are.

import { html, useMemo, useState } from "../html.js";
import { count } from "../words.js";

const SHOWN_CHARS = 100_000;
const DEEPEST_INDENT = 20;
const JSON_TOKENS = /"[^"\\]*(?:\\.[^"\\]*)*"|\{\s*\}|\[\s*\]|[{}[\],:]|[^\s"{}[\],:]+/g;
// These would hide or reorder what a reviewer reads.
const INVISIBLE = /(?![\n\t])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}]/gu;

export function spelledOut(text) {
  const escaped = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return text.replace(INVISIBLE, (found) => found.split("").map(escaped).join(""));
}

/** Only white space changes. To parse and write it again would round large numbers. */
export function indented(text) {
  let depth = 0;
  const newLine = () => `\n${"  ".repeat(Math.min(depth, DEEPEST_INDENT))}`;
  function spaced(token) {
    if (token === "{" || token === "[") depth++;
    if (token === "}" || token === "]") depth--;
    if (["{", "[", ","].includes(token)) return token + newLine();
    if (["}", "]"].includes(token)) return newLine() + token;
    return token === ":" ? ": " : token;
  }
  try {
    JSON.parse(text);
    return text.match(JSON_TOKENS).map(spaced).join("");
  } catch {
    return text;
  }
}

/** Gives the text that a JSON string holds, and any other JSON as it is. */
export function unquoted(json) {
  try {
    return json.startsWith('"') ? JSON.parse(json) : json;
  } catch {
    return json;
  }
}

export function Code({ text = "", label }) {
  const [isWhole, setWhole] = useState(false);
  const whole = useMemo(() => spelledOut(indented(text)), [text]);
  const isCut = !isWhole && whole.length > SHOWN_CHARS;
  return html`<figure class="code">
    ${label && html`<figcaption>${label}</figcaption>`}
    <pre tabindex="0">${isCut ? whole.slice(0, SHOWN_CHARS) : whole}</pre>
    ${isCut &&
    html`<button type="button" onClick=${() => setWhole(true)}>
      Show all ${count(whole.length)} characters
    </button>`}
  </figure>`;
}
