// What a run exchanges with those who follow it: its streams, and its open questions.

import { address, adjust } from "./client.js";
import { h } from "./dom.js";
import { count } from "./format.js";
import { card, pill, site, table, when } from "./parts.js";

const ITEM_COLUMNS = [
  ["#", "faint", (each) => each.position],
  ["Item", "wrap mono", (each) => each.value],
  ["From", "num", (each) => (each.call == null ? "the body" : `call ${each.call}, attempt ${each.attempt}`)],
  ["Written", "num", (each) => when(each.time)],
];

export const chosenStream = (asked, report) =>
  report?.streams?.find(({ name }) => name === asked.stream) ?? report?.streams?.[0];

/** It follows the stream's end, unless the address has a position to go on `from`. */
export function streams(asked, report, page) {
  const chosen = chosenStream(asked, report);
  if (!chosen) return null;
  const onchange = ({ target }) => adjust("run", { ...asked, stream: target.value, from: null });
  const link = (label, from) => h("a", { href: address("run", { ...asked, stream: chosen.name, from }) }, label);
  const loaded = page?.name === chosen.name;
  const last = loaded && page.items.at(-1)?.position;
  return card("Streams",
    h("div.tools.links",
      loaded && (asked.from == null ? page.full : asked.from > 0) && link("First items", 0),
      loaded && asked.from != null && [page.full && last < chosen.position && link("Next items", last), link("Latest items", null)],
      h("select", { "aria-label": "Stream", onchange, value: chosen.name },
        report.streams.map(({ name }) => h("option", { key: name, value: name }, name)))),
    loaded ? h("div.items", { key: asked.from ?? "end", class: asked.from == null && "following" },
      table(ITEM_COLUMNS, page.items, "No items.", (each) => each.position)) : h("div.loading"));
}

const QUESTION_COLUMNS = [
  ["Question", "clip narrow mono", (each) => each.name],
  ["State", "", (each) => pill(each.asked == null ? "awaited" : each.taken ? "being answered" : "queued")],
  ["Value, or where it waits", "wrap", (each) => (each.asked ? h("span.mono", each.value) : site(each.site))],
  ["Asked", "num", (each) => each.asked && when(each.asked)],
  ["Until", "num", (each) => each.until && when(each.until)],
];

export function questions({ total, unanswered, awaited }) {
  const unlisted = total - unanswered.length;
  return total + awaited.length > 0 && card("Open questions", unlisted > 0 && `${count(unlisted)} more are not listed`,
    table(QUESTION_COLUMNS, [...unanswered, ...awaited]));
}
