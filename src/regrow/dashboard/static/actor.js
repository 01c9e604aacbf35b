// What one live actor is doing, in each process that has it.

import { address } from "./client.js";
import { h } from "./dom.js";
import { count, duration } from "./format.js";
import { card, code, empty, fact, labelled, pill } from "./parts.js";

const lines = (label, texts) => texts.length > 0 && labelled(label, code(texts.join("\n")));
const counts = (byName) => Object.entries(byName).map(([name, number]) => `${count(number)} × ${name}`);

function report({ pid, host, actor }) {
  const title = `Process ${pid} on ${host}`;
  if (!actor) return card(title, null, empty("It did not answer. Its event loop may be held up, or its regrow is older."));
  const unlisted = actor.total_children - actor.children.length;
  const attributes = Object.entries(actor.attributes ?? {}).map(([name, text]) => `${name} = ${text}`);
  return card(title, null, h("div.body",
    h("dl.facts",
      fact("Phase", pill(actor.phase)),
      actor.class_name && fact("Class", actor.class_name),
      actor.class_name && fact("Handling", actor.message ? h("span.mono", `${actor.message}()`) : "nothing")),
    lines("Last error", actor.error ? [actor.error] : []),
    lines("Stack", actor.stack),
    h("div.halves",
      lines("Queued", counts(actor.queued)),
      lines("Held", counts(actor.held)),
      lines("Open replies", counts(actor.open_replies)),
      lines("Timers", actor.timers.map(([name, left]) => `${name} in ${duration(left)}`))),
    actor.total_children > 0 && labelled("Children", h("div.chips",
      actor.children.map((path) => h("a.chip.mono", { href: address("actor", { path }) }, path)),
      unlisted > 0 && h("span.faint", `${count(unlisted)} more`))),
    actor.attributes && (lines("Attributes", attributes) || h("p.faint", "It has no attributes."))));
}

export const actor = {
  title: "Actor",
  tab: "",
  parts: ({ path, attributes }) => ({ found: ["actor", { path, attributes }] }),
  draw: ({ asked, data: { found }, summary }) => [
    h("div.heading", h("h1.mono", asked.path),
      summary.actions && h("a.button", { href: address("actor", { ...asked, attributes: asked.attributes ? null : 1 }) },
        asked.attributes ? "Hide attributes" : "Show attributes")),
    found?.map(report),
  ],
};
