// Markdown as elements. Its HTML stays text, and an image becomes a link that loads nothing.

import { html, useMemo } from "../html.js";
import { Lexer } from "../vendor/marked.js";

// The parser's time can grow with the square of the length.
const MOST_PARSED_CHARS = 30_000;
const MOST_CELLS = 30_000;
const DEEPEST = 40;
const SAFE_SCHEMES = ["https:", "http:", "mailto:"];
const ENTITIES = { amp: "&", lt: "<", gt: ">", quot: '"', "#39": "'", nbsp: "\u00a0" };

export function Markdown({ text }) {
  return useMemo(() => html`<div class="markdown">${parsed(text)}</div>`, [text]);
}

export function ExternalLink({ href, children }) {
  if (!URL.canParse(href) || !SAFE_SCHEMES.includes(new URL(href).protocol)) return children;
  // The address is made absolute here, since "http:x" would otherwise lead into this origin.
  const { href: address } = new URL(href);
  return html`<a href=${address} title=${address} target="_blank" rel="noopener noreferrer">
    ${children}
  </a>`;
}

function parsed(text) {
  try {
    if (isModest(text)) return elements(Lexer.lex(text, { gfm: true }));
  } catch {
    // It is nested too deeply.
  }
  return html`<p>${text}</p>`;
}

/** The parser fills each short row of a table, so a small text can make millions of cells. */
function isModest(text) {
  if (text.length > MOST_PARSED_CHARS) return false;
  const widths = text.split(/[\r\n]/).map((line) => line.split("|").length);
  return widths.length * Math.max(...widths) <= MOST_CELLS;
}

let depth = 0;

/** Deep nesting would overflow the stack as it is drawn, and take the whole screen with it. */
function elements(tokens) {
  try {
    if (++depth > DEEPEST) throw new RangeError("it is nested too deeply");
    return tokens.map((token) => ELEMENTS[token.type]?.(token) ?? token.raw);
  } finally {
    depth--;
  }
}

const within = (tag) => (token) => html`<${tag}>${elements(token.tokens)}<//>`;
const decoded = (text) => text.replace(/&(amp|lt|gt|quot|#39|nbsp);/g, (_, name) => ENTITIES[name]);
const row = (tag, cells) => html`<tr>${cells.map(within(tag))}</tr>`;

const ELEMENTS = {
  space: () => "",
  def: () => "",
  paragraph: within("p"),
  blockquote: within("blockquote"),
  strong: within("strong"),
  em: within("em"),
  del: within("del"),
  list_item: within("li"),
  // A reply's headings rank below the page's own.
  heading: (token) => within(token.depth < 3 ? "h3" : "h4")(token),
  text: ({ tokens, text }) => (tokens ? elements(tokens) : decoded(text)),
  escape: ({ text }) => text,
  checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
  br: () => html`<br />`,
  hr: () => html`<hr />`,
  codespan: ({ text }) => html`<code>${text}</code>`,
  code: ({ text }) => html`<pre tabindex="0">${text}</pre>`,
  html: ({ raw, block }) => (block ? html`<p>${raw.trimEnd()}</p>` : raw),
  list: ({ ordered, start, items }) =>
    ordered ? html`<ol start=${start}>${elements(items)}</ol>` : html`<ul>${elements(items)}</ul>`,
  link: ({ href, tokens }) => html`<${ExternalLink} href=${href}>${elements(tokens)}<//>`,
  image: ({ href, text }) => html`<${ExternalLink} href=${href}>[Image: ${text || href}]<//>`,
  table: ({ header, rows }) => html`<div class="scrolls">
    <table>
      <thead>${row("th", header)}</thead>
      <tbody>${rows.map((cells) => row("td", cells))}</tbody>
    </table>
  </div>`,
};
