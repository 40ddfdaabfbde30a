// Draws a workflow's steps from the top down, each below those that it needs.

import { html } from "../html.js";
import { Status, toneOf } from "../parts/basics.js";
import { enumWord } from "../words.js";

const NODE_HEIGHT = 56;
const ROW_HEIGHT = 96;
const NARROWEST_COLUMN = 120;

/** Gives rows of nodes, with `x` in percent. The API lists each step after those that it needs. */
function layOut(steps) {
  const nodes = new Map();
  const rows = [];
  const place = (row, node) => {
    (rows[row] ??= []).push(Object.assign(node, { row }));
    return node;
  };
  for (const step of steps) {
    const needed = (step.after ?? []).flatMap((name) => nodes.get(name) ?? []);
    const indirect = new Set(needed.flatMap((node) => [...node.ancestors]));
    const row = Math.max(-1, ...needed.map((node) => node.row)) + 1;
    // An edge that others imply is left out. A long one takes a place in each row that it crosses.
    const parents = needed.filter((node) => !indirect.has(node)).map((node) => {
      while (node.row < row - 1) node = node.onward ??= place(node.row + 1, { parents: [node] });
      return node;
    });
    const ancestors = new Set([...needed, ...indirect]);
    nodes.set(step.name, place(row, { step, parents, ancestors }));
  }
  const pull = ({ parents }) => parents.reduce((sum, { x }) => sum + x / parents.length, 0);
  for (const row of rows) {
    row.sort((a, b) => pull(a) - pull(b));
    row.forEach((node, index) => {
      node.width = 100 / row.length;
      node.x = (index + 0.5) * node.width;
    });
  }
  return rows;
}

function edgesTo({ parents, step, x, row }) {
  const top = row * ROW_HEIGHT;
  const start = top - ROW_HEIGHT + NODE_HEIGHT;
  const middle = (start + top) / 2;
  const curve = (from) => `M${from.x} ${start} C${from.x} ${middle} ${x} ${middle} ${x} ${top}`;
  return html`<path d=${parents.map(curve).join(" ") + (step ? "" : ` v${NODE_HEIGHT}`)} />`;
}

export function Graph({ steps, chosen, linkTo }) {
  const rows = layOut(steps);
  const nodes = rows.flat();
  const height = (rows.length - 1) * ROW_HEIGHT + NODE_HEIGHT;
  const minWidth = NARROWEST_COLUMN * Math.max(...rows.map((row) => row.length));
  function box({ step, x, row, width }) {
    const status = enumWord(step.status);
    const items = step.itemCount && `${step.completedItems ?? 0}/${step.itemCount}`;
    const attempt = step.attempts?.length > 1 && `try ${step.attempts.length}`;
    const style = {
      left: `${x}%`,
      top: `${row * ROW_HEIGHT}px`,
      width: `calc(${width}% - 12px)`,
      height: `${NODE_HEIGHT}px`,
    };
    return html`<a key=${step.name} class="card step ${toneOf(status)}" style=${style}
      href=${linkTo(step.name)} aria-current=${step.name === chosen}>
      <span title=${step.name}>
        <strong>${step.name}</strong> <small>${items || attempt}</small>
      </span>
      <${Status} word=${status} />
    </a>`;
  }
  const size = { height: `${height}px`, minWidth: `${minWidth}px` };
  return html`<div class="scrolls">
    <nav class="graph" aria-label="Steps" style=${size}>
      <svg viewBox="0 0 100 ${height}" preserveAspectRatio="none" aria-hidden="true">
        ${nodes.filter((node) => node.parents.length).map(edgesTo)}
      </svg>
      ${nodes.filter((node) => node.step).map(box)}
    </nav>
  </div>`;
}
