// What has gone wrong: stuck and failed runs, crashes of actors, and dead letters.

import { buttons } from "./actions.js";
import { forAll } from "./bulk.js";
import { address, here } from "./client.js";
import { h } from "./dom.js";
import { count, plural, seconds } from "./format.js";
import {
  FIRST_PAGE, applied, card, code, heading, notice, pager, runLink, searchBox, site, table, times, when,
} from "./parts.js";

const REMEMBERED = "what the live processes remember";

const path = (each) => h("span", { title: each.path }, each.path);
const identity = (each) => JSON.stringify([each.kind, each.path, each.message, each.text, each.site]);

/** What the live processes remember under `field`, newest first. Equal ones are added up. */
function remembered(processes, field) {
  const all = processes.flatMap((each) => each.snapshot?.[field] ?? [])
    .sort((a, b) => seconds(b.time) - seconds(a.time));
  return [...Map.groupBy(all, identity).values()].map((equal) => ({
    ...equal[0],
    count: equal.reduce((total, each) => total + each.count, 0),
    similar: equal.reduce((total, each) => total + each.similar, 0),
    first: equal.map((each) => each.first ?? each.time).sort((a, b) => seconds(a) - seconds(b))[0],
  }));
}

function incidents(processes, field, who, what) {
  if (!processes) return h("div.loading");
  const silent = processes.filter((each) => !each.snapshot).length;
  return [
    table([
      [who, "clip narrow mono", path],
      ["Message", "clip narrow mono", (each) => each.message],
      [what, "wrap", (each) => [
        each.kind === "gave_up" && "Gave up. ", each.text, site(each.site),
        each.similar > 0 && h("div.faint", `and ${count(each.similar)} more like it, in other actors or words`)]],
      ["Count", "num", (each) => times(each.count)],
      ["When", "num", (each) => [when(each.time), each.count > 1 && h("div.faint.first", "first ", when(each.first))]],
    ], remembered(processes, field), "None.", identity),
    silent > 0 && h("p.empty", `${plural(silent, "process", "processes")} did not answer.`),
  ];
}

const others = (group) => group.count > 1 && h("details",
  h("summary.faint", plural(group.count - 1, "more run")),
  h("div.line", group.others.map(runLink),
    h("a", { href: address("runs", { status: group.status, workflow: group.workflow }) }, "All of this workflow")));

const GROUP_COLUMNS = [
  ["Run", "clip narrow", (group) => runLink(group.id)],
  ["Workflow", "clip narrow", (group) => group.workflow],
  ["Error", "wrap", (group) => [group.error, others(group)]],
  ["Count", "num", (group) => times(group.count, group.partial)],
  ["When", "num", (group) => when(group.time)],
];

export const errors = {
  title: "Errors",
  parts: (_, { store }) => ({ troubles: store && ["errors", { grouped: 1 }], processes: ["processes"] }),
  draw({ data: { troubles, processes }, summary }) {
    const section = (title, status, nothing) => {
      const total = summary.statuses[status];
      const all = total && h("a", { href: address("runs", { status }) }, plural(total, "run"));
      return card(title, all, table(GROUP_COLUMNS, troubles[status], nothing));
    };
    return [
      heading("Errors"),
      troubles && section("Stuck runs", "stuck", "No run is stuck."),
      card("Crashes of actors", REMEMBERED, incidents(processes, "crashes", "Actor", "Error")),
      troubles && section("Failed runs", "failed", "No run has failed."),
    ];
  },
};

const only = (change) => address("dead-letters", { ...here().asked, ...FIRST_PAGE, ...change });

const LETTER_COLUMNS = [
  ["To", "clip narrow mono", (each) => h("a", { href: only({ to: each.path }), title: each.path }, each.path)],
  ["Message", "clip narrow mono", (each) => h("a", { href: only({ message: each.message }) }, each.message)],
  ["Reason", "wrap", (each) => h("details", h("summary", each.reason), code(each.arguments), site(`id ${each.id}`))],
  ["When", "num", (each) => when(each.time)],
];

export const deadLetters = {
  title: "Dead letters",
  parts({ to, message, search, ...position }, { store }) {
    const filter = { to, message, search };
    return {
      page: store && ["dead-letters", { ...filter, ...position }],
      counted: store && ["letter-count", filter],
      processes: ["processes"],
    };
  },
  draw({ asked, data: { page, counted, processes }, summary: { store, actions }, refresh }) {
    const inForce = ["to", "message"].filter((name) => asked[name])
      .map((name) => applied(`${name} ${asked[name]}`, only({ [name]: null })));
    const button = ["", "action", (each) => buttons(each.id, { actions: ["redeliver"] }, refresh)];
    const columns = actions ? [...LETTER_COLUMNS, button] : LETTER_COLUMNS;
    return [
      heading("Dead letters", store && searchBox("Search stored letters"),
        actions && counted?.matches > 0 && forAll("redeliver", { ...asked, ...FIRST_PAGE }, refresh)),
      inForce.length > 0 && h("div.chips", inForce),
      notice(page?.notice),
      page && card("Stored", counted && count(counted.matches), table(columns, page.rows, "None.", (each) => each.id)),
      page && pager("dead-letters", asked, page),
      card("In memory", REMEMBERED, incidents(processes, "dead_letters", "To", "Reason")),
    ];
  },
};
