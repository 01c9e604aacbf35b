// The list of runs, and the audit record.

import { address, go } from "./client.js";
import { h } from "./dom.js";
import { duration, now, plural, seconds } from "./format.js";
import {
  FIRST_PAGE, STATUSES, chip, heading, notice, pager, pill, runLink, searchBox, table, tone, when,
} from "./parts.js";

const sum = (counts) => Object.values(counts).reduce((a, b) => a + b, 0);

const RUN_COLUMNS = [
  ["Run", "clip", (run) => runLink(run.id)],
  ["Workflow", "clip", (run) => run.workflow],
  ["Status", "", (run) => pill(run.status)],
  ["Created", "num", (run) => when(run.created)],
  ["Duration", "num", (run) => run.ended ? duration(seconds(run.ended) - seconds(run.created))
    : h("span.faint", `${duration(now() - seconds(run.created), 0)} so far`)],
];

export const runs = {
  title: "Runs",
  stored: true,
  parts: (asked) => ({
    page: ["runs", asked],
    counts: ["run-counts", { workflow: asked.workflow, search: asked.search }],
  }),
  draw({ asked, data: { page, counts }, summary: { statuses = {}, workflows = {} } }) {
    const filter = (change) => ({ ...asked, ...change, ...FIRST_PAGE });
    const onchange = ({ target }) => go("runs", filter({ workflow: target.value || null }));
    const names = new Set([...Object.keys(workflows), asked.workflow].filter(Boolean));
    const matching = (status) => counts && (status ? (Object.hasOwn(counts, status) ? counts[status] : 0) : sum(counts));
    const shown = (status) => (counts ?? statuses)[status] || status === asked.status;
    const nothing = sum(statuses) ? "No run matches." : "No run has been started yet.";
    return [
      heading("Runs",
        searchBox("Search ids"),
        h("select", { "aria-label": "Workflow", onchange, value: asked.workflow ?? "" },
          h("option", { value: "" }, "Every workflow"),
          [...names].map((value) => h("option", { key: value, value }, value)))),
      h("div.heading",
        h("nav.chips", { "aria-label": "Status" },
          chip("all", matching(null), address("runs", filter({ status: null })), !asked.status),
          STATUSES.filter(shown).map((status) =>
            chip(status, matching(status), address("runs", filter({ status })), status === asked.status, tone(status)))),
        counts && h("p.matches.faint", plural(matching(asked.status), "run matches", "runs match"))),
      notice(page?.notice),
      page && h("section.card", table(RUN_COLUMNS, page.rows, page.previous ? "No more runs." : nothing, (run) => run.id)),
      page && pager("runs", asked, page),
    ];
  },
};

export const COMMAND_COLUMNS = [
  ["Command", "wrap", (each) => [
    h("strong", each.action), " ", h("span.mono", each.detail), each.reason && h("div.faint", each.reason)]],
  ["Outcome", "", (each) => pill(each.outcome)],
  ["By", "clip narrow", (each) => each.by],
  ["When", "num", (each) => when(each.time)],
];

export const audit = {
  title: "Audit",
  stored: true,
  parts: () => ({ records: ["audit"] }),
  draw: ({ data: { records } }) => [
    heading("Audit"),
    records && h("section.card", table(
      [["Run", "clip narrow", (each) => each.run != null && runLink(each.run)], ...COMMAND_COLUMNS], records,
      "No command has been given from the command line or the dashboard.", (each) => each.id)),
  ],
};
