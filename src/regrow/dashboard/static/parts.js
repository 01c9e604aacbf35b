// The pieces that several pages are made of.

import { address, adjust, go, here } from "./client.js";
import { h } from "./dom.js";
import { ago, count, moment, short } from "./format.js";

export const STATUSES = [
  "pending", "running", "waiting", "paused", "undoing", "stuck", "failed", "cancelled", "completed",
];

const TONES = {
  good: ["completed", "taken"],
  busy: ["running", "starting", "being answered"],
  idle: ["waiting", "queued", "paused", "stored", "awaited"],
  warn: ["retrying", "undoing", "undone", "interrupted", "stopping", "stuck", "unknown"],
  bad: ["failed", "refused", "down", "parked"],
};

/** The class that gives a status its colour. */
export const tone = (status) =>
  Object.keys(TONES).find((name) => TONES[name].includes(status)) ?? "plain";

export const pill = (status) => h("span.pill", { class: tone(status) }, status);
export const when = (iso) => h("time", { datetime: iso, title: moment(iso) }, ago(iso));
export const runLink = (id) => h("a.mono", { href: address("run", { id }), title: id }, id);
export const empty = (text) => h("p.empty", text);
export const code = (text) => h("pre", { tabindex: 0 }, text);

export const heading = (title, ...tools) => h("div.heading", h("h1", title), h("div.tools", tools));
export const site = (text) => text && h("div.faint.mono", text);
export const times = (number, more) => h("span.figure.warn", `×${count(number)}${more ? "+" : ""}`);

export const figure = (value, colour) => h("span", { class: value ? `figure ${colour}` : "faint" }, count(value));
export const fact = (label, value) => h("div", h("dt", label), h("dd", value));

/** A filter that is in force. Its link leads to the list without it. */
export const applied = (text, href) =>
  h("a.chip.applied", { href, "aria-label": `Remove the filter ${text}` }, h("bdi.mono", text), h("span", "×"));

export const chip = (label, number, href, current, colour) =>
  h("a.chip", { href, class: colour, "aria-current": current && "true" },
    label, h("span", number == null ? "…" : short(number)));

export const card = (title, aside, ...body) =>
  h("section.card", { "aria-label": title }, h("header", h("h2", title), h("div.aside", aside)), body);

export const labelled = (label, content) => h("div.labelled", h("h3", label), content);

/** Each column is its heading, its classes, and a function from a row to its cell. */
export function table(columns, rows, nothing, keyOf) {
  if (!rows.length) return empty(nothing);
  const cell = (row) => ([heading, classes, content]) => h("td", { class: classes, "data-label": heading }, content(row));
  return h("div.scroll", h("table",
    h("thead", h("tr", columns.map(([heading, classes]) => h("th", { class: classes }, heading)))),
    h("tbody", rows.map((row) => h("tr", { key: keyOf?.(row) }, columns.map(cell(row))))),
  ));
}

/** The parameters that say where a page begins, as they are on the first. */
export const FIRST_PAGE = { after: null, before: null, at: null };

/** `previous` and `next` are such parameters, where there is a page. A list that only goes forward says `first`. */
export function pager(page, asked, { first, previous, next }) {
  if (!first && !previous && !next) return null;
  const link = (label, cursor) =>
    h("a.button", { href: cursor && address(page, { ...asked, ...FIRST_PAGE, ...cursor }) }, label);
  return h("nav.pager", { "aria-label": "Pages" },
    link("First page", (first || previous) && FIRST_PAGE), first == null && link("Previous page", previous), link("Next page", next));
}

export const notice = (text) => text && h("p.receipt.plain", text);

const TYPING_MS = 200;
let typing = null;

/** Edits the address's `search`, and shows it except while the address lags behind the keys. */
export function searchBox(label, reset = {}) {
  const show = (input) => {
    const search = here().asked.search ?? "";
    if (typing == null && input.value !== search) input.value = search;
  };
  const oninput = ({ target }) => {
    const from = location.hash;
    clearTimeout(typing);
    typing = setTimeout(() => {
      typing = null;
      if (location.hash !== from) return show(target);
      const { page, asked } = here();
      // A search is one entry in the history, however it is edited.
      const move = asked.search && (asked.after ?? asked.before) == null ? adjust : go;
      move(page, { ...asked, ...FIRST_PAGE, ...reset, search: target.value || null });
    }, TYPING_MS);
  };
  return h("input", {
    type: "search", placeholder: label, "aria-label": label, autocapitalize: "off", maxlength: 1024, oninput, drawn: show,
  });
}
