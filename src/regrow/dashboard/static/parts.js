// The pieces that several pages are made of.

import { address } from "./client.js";
import { h } from "./dom.js";
import { ago, moment } from "./format.js";

export const STATUSES = [
  "pending", "running", "waiting", "paused", "undoing", "stuck", "failed", "cancelled", "completed",
];

const TONES = {
  good: ["completed", "taken"],
  busy: ["running", "starting"],
  idle: ["waiting", "queued", "paused", "stored"],
  warn: ["retrying", "undoing", "undone", "interrupted", "stopping", "stuck"],
  bad: ["failed", "refused", "down"],
};

/** The class that gives a status its colour. */
export const tone = (status) =>
  Object.keys(TONES).find((name) => TONES[name].includes(status)) ?? "plain";

export const pill = (status) => h("span.pill", { class: tone(status) }, status);
export const when = (iso) => h("time", { datetime: iso, title: moment(iso) }, ago(iso));
export const runLink = (id) => h("a.mono", { href: address("run", { id }), title: id }, id);
export const empty = (text) => h("p.empty", text);
export const code = (text) => h("pre", { tabindex: 0 }, text);

export const card = (title, aside, ...body) =>
  h("section.card", { "aria-label": title }, h("header", h("h2", title), h("div.aside", aside)), body);

export const labelled = (label, content) => h("div.labelled", h("h3", label), content);

/** Each column is its heading, its classes, and a function from a row to its cell. */
export function table(columns, rows, nothing) {
  if (!rows.length) return empty(nothing);
  const cell = (row) => ([, classes, content]) => h("td", { class: classes }, content(row));
  return h("div.scroll", h("table",
    h("thead", h("tr", columns.map(([heading, classes]) => h("th", { class: classes }, heading)))),
    h("tbody", rows.map((row) => h("tr", columns.map(cell(row))))),
  ));
}

/** `next` is the `after` of the following page, if there is one. */
export function pager(page, asked, next) {
  if (asked.after == null && next == null) return null;
  const link = (label, after, enabled) =>
    h("a.button", { href: enabled && address(page, { ...asked, after }) }, label);
  return h("nav.pager", link("First page", null, asked.after != null), link("Next page", next, next != null));
}

let typing;

export function searchBox(label, value, search) {
  const oninput = ({ target }) => {
    clearTimeout(typing);
    typing = setTimeout(() => target.isConnected && search(target.value || null), 200);
  };
  // While it is being typed in, the address lags behind it.
  const focused = document.activeElement?.type === "search" ? document.activeElement.value : null;
  const props = { type: "search", placeholder: label, "aria-label": label, oninput };
  return h("input", { ...props, value: focused ?? value ?? "" });
}
