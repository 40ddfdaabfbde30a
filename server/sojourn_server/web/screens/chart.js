// Stacked bars, one for each day.

import { html } from "../html.js";

export const SERIES_COUNT = 6;
const LABELLED_DAYS = 5;
const dayNames = new Intl.DateTimeFormat("en", { month: "short", day: "numeric", timeZone: "UTC" });

const sum = (values) => values.reduce((total, value) => total + value, 0);

/** The lowest round number that is not below the value, and that halves into a round one. */
function ceilingOf(value) {
  const magnitude = 10 ** Math.floor(Math.log10(value || 1));
  return [1, 2, 3, 4, 6, 8, 10].map((each) => each * magnitude).find((each) => each >= value);
}

/** Each bar is a day and its value in each series. */
export function BarChart({ bars, format }) {
  const top = ceilingOf(Math.max(...bars.map(([, values]) => sum(values))));
  const labelEvery = Math.ceil(bars.length / LABELLED_DAYS);
  const part = (value, series) =>
    html`<i class="series-${series}" style=${{ height: `${(100 * value) / top}%` }} />`;
  function bar([day, values], index) {
    const name = dayNames.format(new Date(day));
    const description = `${name}: ${format(sum(values))}`;
    return html`<li title=${description} aria-label=${description}>
      ${values.map(part)}
      ${(bars.length - 1 - index) % labelEvery === 0 && html`<span>${name}</span>`}
    </li>`;
  }
  return html`<div class="chart">
    <div class="scale" aria-hidden="true">
      ${[top, top / 2, 0].map((value) => html`<span>${format(value)}</span>`)}
    </div>
    <ol aria-label="Usage by day">${bars.map(bar)}</ol>
  </div>`;
}
