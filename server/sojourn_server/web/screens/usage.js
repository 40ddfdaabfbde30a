// The ledger by day, as a chart and a table.

import { listPages } from "../api/connect.js";
import { useLoad } from "../api/hooks.js";
import { html } from "../html.js";
import { Empty, Facts, Loaded, Tabs } from "../parts/basics.js";
import { link, useTitle } from "../routes.js";
import { capitalized, compact, cost, count, number, tokenCount, when } from "../words.js";
import { BarChart, SERIES_COUNT } from "./chart.js";

const DAY_MS = 86_400_000;
const MOST_PAGES = 20;
const MOST_TABLE_ROWS = 100;
const COLUMNS = ["Cost", "Calls", "Input tokens", "Output tokens"];
const MEASURES = {
  tokens: { of: (total) => tokenCount(total.usage), format: compact },
  cost: {
    of: (total) => number(total.usage?.costNanos) / 1e9,
    format: (amount) => `$${Number(amount.toPrecision(3))}`,
  },
  calls: { of: (total) => number(total.calls), format: compact },
};
// The first of each is the default.
const CHOICES = {
  measure: Object.keys(MEASURES),
  by: ["model", "agent", "owner", "purpose"],
  days: ["30", "7", "90"],
};

export function Usage({ query }) {
  useTitle("Usage");
  const chosen = (name) => CHOICES[name].find((each) => each === query[name]) ?? CHOICES[name][0];
  const picker = (name, label, wording, choices = CHOICES[name]) => {
    const tabs = choices.map((value) => ({
      name: wording(value),
      href: link(["usage"], { ...query, [name]: value }),
      isCurrent: value === chosen(name),
    }));
    return html`<${Tabs} class="segments" label=${label} tabs=${tabs} />`;
  };
  const [by, dayCount] = [chosen("by"), number(chosen("days"))];
  const result = useLoad((signal) => readTotals(by, dayCount, signal), [by, dayCount]);
  return html`<div class="page">
    <header class="page-head">
      <h1>Usage</h1>
      ${picker("days", "Period", (days) => `${days} days`, CHOICES.days.toSorted((a, b) => a - b))}
    </header>
    <${Loaded} result=${result}>
      ${(ledger) => html`<${Report} ...${ledger} measure=${MEASURES[chosen("measure")]}>
        ${picker("measure", "Measure", capitalized)} ${picker("by", "Group by", capitalized)}
      <//>`}
    <//>
  </div>`;
}

async function readTotals(by, dayCount, signal) {
  const dayAt = (index) => new Date(Date.now() - (dayCount - 1 - index) * DAY_MS);
  const days = Array.from({ length: dayCount }, (_, i) => dayAt(i).toISOString().slice(0, 10));
  const request = { by: ["day", by], startTime: `${days[0]}T00:00:00Z` };
  return { by, days, ...(await listPages("ListUsage", request, "totals", MOST_PAGES, signal)) };
}

function summed(totals) {
  const sum = { calls: 0, usage: {} };
  for (const { calls, usage = {} } of totals) {
    sum.calls += number(calls);
    for (const name in usage) sum.usage[name] = number(sum.usage[name]) + number(usage[name]);
  }
  return sum;
}

function Report({ by, days, items, hasMore, measure, children: pickers }) {
  if (!items.length) {
    return html`<${Empty} title="No model calls in these ${days.length} days" />`;
  }
  const groups = [...Map.groupBy(items, (total) => total[by] || "(none)")]
    .map(([name, totals]) => ({ name, totals, ...summed(totals) }))
    .sort((a, b) => measure.of(b) - measure.of(a));
  // The last colour stands for all of the smallest groups.
  const seriesOf = (rank) => Math.min(rank, SERIES_COUNT - 1);
  const bars = new Map(days.map((day) => [day, Array(SERIES_COUNT).fill(0)]));
  groups.forEach(({ totals }, rank) => {
    for (const total of totals.filter(({ day }) => bars.has(day))) {
      bars.get(total.day)[seriesOf(rank)] += measure.of(total);
    }
  });
  const all = summed(items);
  const unrecorded = items.find((total) => total.unrecordedUntil)?.unrecordedUntil;
  const row = ({ name, calls, usage }, rank) => html`<tr>
    <th scope="row"><span class="swatch series-${seriesOf(rank)}" />${name}</th>
    <td>${cost(usage)}</td>
    <td>${count(calls)}</td>
    <td>${count(usage.inputTokens)}</td>
    <td>${count(usage.outputTokens)}</td>
  </tr>`;
  const figures = [
    ["Cost", cost(all.usage)],
    ["Tokens", compact(tokenCount(all.usage))],
    ["Model calls", count(all.calls)],
  ];
  return html`
    <${Facts} class="figures" facts=${figures} />
    ${hasMore && html`<p class="problem">There are too many rows, so these totals lack some.</p>`}
    <section class="card padded">
      <div class="buttons apart">${pickers}</div>
      <${BarChart} bars=${[...bars]} format=${measure.format} />
    </section>
    <div class="card scrolls">
      <table class="numbers">
        <thead>
          <tr>${[capitalized(by), ...COLUMNS].map((name) => html`<th>${name}</th>`)}</tr>
        </thead>
        <tbody>${groups.slice(0, MOST_TABLE_ROWS).map(row)}</tbody>
      </table>
    </div>
    <p class="muted">
      Days are in UTC. The chart's cost leaves out calls with no known price.
      ${groups.length > MOST_TABLE_ROWS && ` The table has the largest ${MOST_TABLE_ROWS} rows.`}
      ${unrecorded && ` Calls from before ${when(unrecorded)} were not recorded.`}
    </p>
  `;
}
