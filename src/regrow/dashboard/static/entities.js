// The keys of each kind of entity, and the state, timers and mail of one.

import { address } from "./client.js";
import { h } from "./dom.js";
import { count, duration, plural } from "./format.js";
import { card, chip, code, empty, heading, labelled, pager, searchBox, table, when } from "./parts.js";

const MAIL_COLUMNS = [
  ["Message", "mono", (each) => each.message],
  ["Arguments", "wrap mono", (each) => each.arguments !== "{}" && each.arguments],
  ["Due", "num", (each) => (each.due ? when(each.due) : "now")],
  ["Repeats", "num", (each) => each.period && `every ${duration(each.period)}`],
];

const EVENT_COLUMNS = [
  ["#", "", (each) => each.position],
  ["Event", "", (each) => each.type],
  ["Data", "wrap mono", (each) => each.data],
];

function stateCard(state, back) {
  const behind = state.later_events.length > 0;
  const unlisted = state.total_mail - state.mail.length;
  const aside = [
    state.updated && [`version ${state.version} · `, when(state.updated)],
    h("a.live", { href: address("actor", { path: state.kind === "/" ? state.key : `/${state.kind}/${state.key}` }) }, "Inspect"),
    h("a.back", { href: back }, "Back to the keys"),
  ];
  return card(state.key || '""', aside,
    h("div.body",
      state.updated ? labelled(behind ? "Snapshot" : "State", code(state.state))
        : h("p.faint", "It has stored no state, so it has the first state of its class."),
      behind && labelled("Events since the snapshot", table(EVENT_COLUMNS, state.later_events)),
      state.mail.length > 0 && labelled("Timers and mail", table(MAIL_COLUMNS, state.mail)),
      unlisted > 0 && h("p.faint", `${count(unlisted)} more are not listed.`)));
}

/** On a narrow screen the state is above the keys, and so may be out of sight when it opens. */
function reveal(panel) {
  if (panel.revealed) return;
  panel.revealed = true;
  if (panel.getBoundingClientRect().top < 0) panel.scrollIntoView();
}

export const entities = {
  title: "Entities",
  stored: true,
  parts: ({ kind, key, search, after, before }, _, { page }) => ({
    page: ["entities", { kind, search, after, before }],
    state: key != null && (kind ?? page?.kind) != null && ["state", { kind: kind ?? page.kind, key }],
  }),
  draw({ asked, data: { page, state } }) {
    if (!page?.kinds.length) {
      return [heading("Entities"), page && h("section.card", empty("No entity has stored state, timers or mail."))];
    }
    const { kind } = page;
    const link = ({ key }) => h("a.mono", {
      href: address("entities", { ...asked, kind, key }), title: key, "aria-current": key === asked.key && "true",
    }, key || '""');
    const updated = (each) => (each.updated ? when(each.updated) : h("span.faint", "timers or mail only"));
    const columns = [["Key", "clip", link], ["Updated", "num", updated]];
    const list = { ...asked, kind, key: null };
    return [
      heading("Entities", searchBox("Search keys", { kind, key: null })),
      h("div.heading",
        h("nav.chips", page.kinds.map((each) => chip(
          each.kind === "/" ? "named actors" : each.kind, each.count,
          address("entities", { kind: each.kind }), each.kind === kind))),
        h("p.matches.faint", plural(page.matches, "key matches", "keys match"))),
      h("div.halves.entities",
        h("div.stack", h("section.card.keys", table(columns, page.rows, "No key matches.", (each) => each.key)),
          pager("entities", list, page)),
        state && asked.key != null
          ? h("div.sticky", { key: state.key, drawn: reveal }, stateCard(state, address("entities", list)))
          : h("div.sticky.unchosen", h("section.card", empty("Choose a key to see its state.")))),
    ];
  },
};
