// The list of runs, and the audit record.

import { forAll } from "./bulk.js";
import { address, go } from "./client.js";
import { h } from "./dom.js";
import { duration, now, plural, seconds } from "./format.js";
import {
  FIRST_PAGE, STATUSES, applied, chip, heading, notice, pager, pill, runLink, searchBox, table, tone, when,
} from "./parts.js";

const sum = (counts) => Object.values(counts).reduce((a, b) => a + b, 0);

const LIVE = ["pending", "running", "waiting", "paused", "undoing", "stuck"];

function labelsIn(asked) {
  try {
    return { ...JSON.parse(asked.labels ?? "{}") };
  } catch {
    return {}; // the server says what is wrong with it
  }
}

const spelled = (labels) => (labels.length ? JSON.stringify(Object.fromEntries(labels)) : null);

/** A box whose text becomes a filter on Enter. */
function adder(label, props, add) {
  const onsubmit = (event) => {
    event.preventDefault();
    const [input] = event.target.elements;
    if (input.value) add(input.value);
    input.value = "";
  };
  return h("form.adder", { onsubmit },
    h("input", { placeholder: label, "aria-label": label, autocapitalize: "off", enterkeyhint: "search", maxlength: 321, ...props }));
}

const RUN_COLUMNS = [
  ["Run", "clip", (run) => runLink(run.id)],
  ["Workflow", "clip", (run) => run.workflow],
  ["Group", "clip narrow titled", (run) => run.group],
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
    counts: ["run-counts", { workflow: asked.workflow, search: asked.search, labels: asked.labels, group: asked.group }],
  }),
  draw({ asked, data: { page, counts }, summary: { statuses = {}, workflows = {}, actions }, refresh }) {
    const filter = (change) => ({ ...asked, ...change, ...FIRST_PAGE });
    const onchange = ({ target }) => go("runs", filter({ workflow: target.value || null }));
    const names = new Set([...Object.keys(workflows), asked.workflow].filter(Boolean));
    const matching = (status) => counts && (status ? (Object.hasOwn(counts, status) ? counts[status] : 0) : sum(counts));
    const shown = (status) => (counts ?? statuses)[status] || status === asked.status;
    const nothing = sum(statuses) ? "No run matches." : "No run has been started yet.";
    const labels = Object.entries(labelsIn(asked));
    const addLabel = (text) => go("runs", filter({ labels: spelled([...labels, text.match(/^([^=]+)=(.*)$/s).slice(1)]) }));
    const inForce = [
      asked.group && applied(`group ${asked.group}`, address("runs", filter({ group: null }))),
      ...labels.map((label) => applied(label.join("="),
        address("runs", filter({ labels: spelled(labels.filter((other) => other !== label)) })))),
    ].filter(Boolean);
    const offer = (action, among) => actions && among.some((status) => counts?.[status] && (asked.status || status) === status)
      && forAll(action, filter({}), refresh);
    const columns = RUN_COLUMNS.filter(([name]) => name !== "Group" || page?.rows.some((run) => run.group));
    return [
      heading("Runs",
        searchBox("Search ids"),
        adder("Label, as name=value", { placeholder: "label=value", pattern: "[^=]+=.*", title: "A name, = and a value, then Enter" }, addLabel),
        adder("Group", { title: "A group's whole name, then Enter" }, (group) => go("runs", filter({ group }))),
        h("select", { "aria-label": "Workflow", onchange, value: asked.workflow ?? "" },
          h("option", { value: "" }, "Every workflow"),
          [...names].map((value) => h("option", { key: value, value }, value)))),
      inForce.length > 0 && h("div.chips", inForce),
      h("div.heading",
        h("nav.chips", { "aria-label": "Status" },
          chip("all", matching(null), address("runs", filter({ status: null })), !asked.status),
          STATUSES.filter(shown).map((status) =>
            chip(status, matching(status), address("runs", filter({ status })), status === asked.status, tone(status)))),
        h("div.tools",
          counts && h("p.matches.faint", plural(matching(asked.status), "run matches", "runs match")),
          offer("retry", ["failed", "stuck"]), offer("cancel", LIVE))),
      notice(page?.notice),
      page && h("section.card", table(columns, page.rows, page.previous ? "No more runs." : nothing, (run) => run.id)),
      page && pager("runs", asked, page),
    ];
  },
};

export const COMMAND_COLUMNS = [
  ["Command", "wrap", (each) => [
    h("strong", each.action), " ", h("span.mono", each.detail), each.reason && h("div.faint", each.reason),
    each.action.endsWith(" all") && h("a.more", { href: address("audit", { job: each.id }) }, "Its commands")]],
  ["Outcome", "", (each) => pill(each.outcome)],
  ["By", "clip narrow", (each) => each.by],
  ["When", "num", (each) => when(each.time)],
];

export const audit = {
  title: "Audit",
  stored: true,
  parts: ({ job }) => ({ records: ["audit", { job }] }),
  draw: ({ asked: { job }, data: { records } }) => [
    heading("Audit"),
    job && h("div.chips", applied(`job ${job}`, address("audit"))),
    records && h("section.card", table(
      [["Run", "clip narrow", (each) => each.run != null && runLink(each.run)], ...COMMAND_COLUMNS], records,
      job ? "It gave no command." : "No command has been given from the command line or the dashboard.", (each) => each.id)),
  ],
};
