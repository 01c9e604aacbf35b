// The pages that are tables: runs, errors, entities, dead letters and the audit record.

import { address, adjust } from "./client.js";
import { h } from "./dom.js";
import { count, duration, now, plural, seconds, short } from "./format.js";
import {
  STATUSES, card, code, empty, labelled, pager, pill, runLink, searchBox, table, tone, when,
} from "./parts.js";

const heading = (title, ...tools) => h("div.heading", h("h1", title), h("div.tools", tools));
const next = (page, field) => (page.more ? page.rows.at(-1)[field] : null);

const chip = (label, number, href, current, colour) =>
  h("a.chip", { href, class: colour, "aria-current": current && "true" }, label, h("span", short(number)));

/** What the live processes remember under `field`, newest first. */
const remembered = (processes, field) =>
  (processes ?? []).flatMap((each) => each.snapshot?.[field] ?? [])
    .sort((a, b) => seconds(b.time) - seconds(a.time));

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
  parts: (asked) => ({ page: ["runs", asked] }),
  draw({ asked, data: { page }, summary: { statuses = {}, workflows = {} } }) {
    const filter = (change) => ({ ...asked, ...change, after: null });
    const total = Object.values(statuses).reduce((a, b) => a + b, 0);
    const onchange = ({ target }) => adjust("runs", filter({ workflow: target.value || null }));
    const names = new Set([...Object.keys(workflows), asked.workflow].filter(Boolean));
    return [
      heading("Runs",
        searchBox("Search ids", asked.search, (search) => adjust("runs", filter({ search }))),
        h("select", { "aria-label": "Workflow", onchange, value: asked.workflow ?? "" },
          h("option", { value: "" }, "Every workflow"),
          [...names].map((value) => h("option", { value }, value)))),
      h("nav.chips", { "aria-label": "Status" },
        chip("all", total, address("runs", filter({ status: null })), !asked.status),
        STATUSES.filter((status) => statuses[status] || status === asked.status).map((status) =>
          chip(status, statuses[status] ?? 0, address("runs", filter({ status })), status === asked.status, tone(status)))),
      page && h("section.card", table(RUN_COLUMNS, page.rows, total ? "No run matches." : "No run has been started yet.")),
      page && pager("runs", asked, next(page, "id")),
    ];
  },
};

const TROUBLE_COLUMNS = [
  ["Run", "clip narrow", (run) => runLink(run.id)],
  ["Workflow", "clip narrow", (run) => run.workflow],
  ["Error", "wrap", (run) => run.error],
  ["When", "num", (run) => when(run.time)],
];

const MISHAP_COLUMNS = [
  ["Actor", "clip narrow mono", (each) => h("span", { title: each.path }, each.path)],
  ["Message", "clip narrow mono", (each) => each.message],
  ["Error", "wrap", (each) => [
    each.kind === "gave_up" && "Gave up. ", each.text, each.site && h("div.faint.mono", each.site)]],
  ["When", "num", (each) => when(each.time)],
];

export const errors = {
  title: "Errors",
  parts: (_, { store }) => ({ troubles: store && ["errors"], processes: ["processes"] }),
  draw({ data: { troubles, processes }, summary }) {
    const section = (title, status, nothing) => {
      const total = summary.statuses[status];
      const all = total && h("a", { href: address("runs", { status }) }, plural(total, "run"));
      return card(title, all, table(TROUBLE_COLUMNS, troubles[status], nothing));
    };
    return [
      heading("Errors"),
      troubles && section("Stuck runs", "stuck", "No run is stuck."),
      card("Crashes of actors", "the latest that the live processes remember", processes
        ? table(MISHAP_COLUMNS, remembered(processes, "crashes"), "None.") : h("div.loading")),
      troubles && section("Failed runs", "failed", "No run has failed."),
    ];
  },
};

function stateCard(state) {
  const mail = table([
    ["Message", "mono", (each) => each.message],
    ["Due", "num", (each) => (each.due ? when(each.due) : "now")],
  ], state.mail);
  const events = table([
    ["#", "", (each) => each.position],
    ["Event", "", (each) => each.type],
    ["Data", "wrap mono", (each) => each.data],
  ], state.later_events);
  const behind = state.later_events.length > 0;
  return card(state.key, [`version ${state.version} · `, when(state.updated)],
    h("div.body", labelled(behind ? "Snapshot" : "State", code(state.state)),
      behind && labelled("Events since the snapshot", events),
      state.mail.length > 0 && labelled("Timers and mail", mail)));
}

export const entities = {
  title: "Entities",
  stored: true,
  parts: ({ kind, key, search, after }) => ({
    page: ["entities", { kind, search, after }],
    state: key != null && ["state", { kind, key }],
  }),
  draw({ asked, data: { page, state } }) {
    if (!page?.kinds.length) {
      return [heading("Entities"), page && h("section.card", empty("No entity has stored state."))];
    }
    const { kind } = page;
    const link = ({ key }) => h("a.mono", {
      href: address("entities", { ...asked, kind, key }), title: key, "aria-current": key === asked.key && "true",
    }, key || '""');
    const columns = [["Key", "clip", link], ["Updated", "num", (each) => when(each.updated)]];
    return [
      heading("Entities", searchBox("Search keys", asked.search, (search) => adjust("entities", { kind, search }))),
      h("nav.chips", page.kinds.map((each) => chip(
        each.kind === "/" ? "named actors" : each.kind, each.count,
        address("entities", { kind: each.kind }), each.kind === kind))),
      h("div.halves",
        h("div.stack", h("section.card", table(columns, page.rows, "No key matches.")),
          pager("entities", { ...asked, kind, key: null }, next(page, "key"))),
        h("div.sticky", state && asked.key != null ? stateCard(state)
          : h("section.card", empty("Choose a key to see its state.")))),
    ];
  },
};

const letterColumns = (reason) => [
  ["To", "clip narrow mono", (each) => h("span", { title: each.path }, each.path)],
  ["Message", "clip narrow mono", (each) => each.message],
  ["Reason", "wrap", reason],
  ["When", "num", (each) => when(each.time)],
];

export const deadLetters = {
  title: "Dead letters",
  parts: ({ after }, { store }) => ({ page: store && ["dead-letters", { after }], processes: ["processes"] }),
  draw({ asked, data: { page, processes }, summary }) {
    const stored = (each) => h("details", { key: each.id }, h("summary", each.reason),
      code(each.arguments), h("div.faint.mono", `id ${each.id}`));
    return [
      heading("Dead letters"),
      page && card("Stored", count(summary.dead_letters), table(letterColumns(stored), page.rows, "None.")),
      page && pager("dead-letters", asked, next(page, "id")),
      card("In memory", "the latest that the live processes remember", processes
        ? table(letterColumns((each) => each.text), remembered(processes, "dead_letters"), "None.")
        : h("div.loading")),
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
      "No command has been given from the command line or the dashboard.")),
  ],
};
