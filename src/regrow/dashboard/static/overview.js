// The first page: counts, charts, the live tree, and what needs a person.

import { charts } from "./charts.js";
import { address } from "./client.js";
import { h } from "./dom.js";
import { count } from "./format.js";
import { STATUSES, card, empty, pill, runLink, times, tone, when } from "./parts.js";
import { trees } from "./tree.js";

const WINDOWS = { 300: "5 min", 3600: "1 hour", 86400: "1 day", 604800: "1 week" };
const ALWAYS = ["running", "waiting", "stuck", "failed", "completed"];
const MOST_TROUBLES = 6;

const windowOf = (asked) => (Object.hasOwn(WINDOWS, asked.seconds) ? asked.seconds : "3600");

function tiles(statuses) {
  const shown = STATUSES.filter((status) => statuses[status] || ALWAYS.includes(status));
  return h("div.tiles", shown.map((status) =>
    h("a.tile", { href: address("runs", { status }), class: statuses[status] ? tone(status) : "plain" },
      h("span.label", status), h("strong", count(statuses[status] ?? 0)))));
}

function attention({ stuck, failed }) {
  const items = [...stuck, ...failed].slice(0, MOST_TROUBLES).map((run) =>
    h("li", h("div.line", pill(run.status), runLink(run.id), run.count > 1 && times(run.count, run.partial), when(run.time)),
      h("p", { title: run.error }, run.error)));
  return card("Needs attention", h("a", { href: address("errors") }, "All errors"),
    items.length ? h("ul.troubles", items) : empty("No run is stuck, and none has failed."));
}

export const overview = {
  title: "Overview",
  parts: (asked, { store }) => ({
    processes: ["processes", { open: asked.open }],
    series: store && ["series", { seconds: windowOf(asked) }],
    errors: store && ["errors", { grouped: 1 }],
  }),
  draw({ asked, data, summary }) {
    if (!summary.store) return trees(data.processes, asked);
    const choices = Object.entries(WINDOWS).map(([seconds, label]) =>
      h("a", { href: address("", { ...asked, seconds }), "aria-current": seconds === windowOf(asked) && "true" }, label));
    return [
      h("div.heading", h("h1", "Overview"), h("nav.segments", choices)),
      tiles(summary.statuses),
      h("div.thirds", charts(data.series)),
      h("div.split", h("div.stack", trees(data.processes, asked)), data.errors && attention(data.errors)),
    ];
  },
};
