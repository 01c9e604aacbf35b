// Each live process's supervision tree, with its entities and runs in memory.

import { address } from "./client.js";
import { h } from "./dom.js";
import { count, duration, percent, plural } from "./format.js";
import { card, empty, pill, table } from "./parts.js";

const TITLE = "Supervision tree";
const GROUPS = ["supervisor", "entities", "workflow"];

/** For each line, what to draw at each level to its left. */
function withGuides(lines) {
  const continues = [];
  return lines.toReversed().map((line) => {
    const guides = Array.from({ length: line.depth }, (_, at) => {
      if (at + 1 === line.depth) return continues[line.depth] ? "tee" : "elbow";
      return continues[at + 1] ? "pipe" : "gap";
    });
    continues.length = line.depth;
    continues[line.depth] = true;
    return { ...line, guides };
  }).reverse();
}

function name(line) {
  const href = line.kind === "run" ? address("run", { id: line.name })
    : line.kind === "workflow" ? address("runs", { workflow: line.name })
    : line.kind === "entities" ? address("entities", { kind: line.name }) : null;
  const label = line.kind === "more" ? h("span.faint", `${count(line.count)} more`)
    : h(href ? "a.name" : "span.name", { href, title: line.path, class: GROUPS.includes(line.kind) && "group" }, line.name);
  const kind = line.kind !== "more" && h("span.kind", line.kind);
  return h("div.branch", line.guides.map((guide) => h("i", { class: guide })), label, kind);
}

function doing(line) {
  if (line.kind === "more") return null;
  if (line.count != null) return h("span.faint", `${count(line.count)} in memory`);
  if (line.state !== "running") return h("span", { title: line.error }, pill(line.state), " ", h("span.faint", line.error));
  const last = line.error && h("span.faint", { title: line.error }, `last crash: ${line.error}`);
  if (line.message) return [h("i.dot.busy"), h("span.mono", `${line.message}() `), last];
  return [h("i.dot.good"), line.error ? last : h("span.faint", "running")];
}

const figure = (value, tone) => h("span", { class: value ? `figure ${tone}` : "faint" }, count(value));

const COLUMNS = [
  ["Actor", "tree", name],
  ["State", "clip", doing],
  ["Restarts", "num", (line) => figure(line.restarts, "warn")],
  ["Queued", "num", (line) => figure(line.queued, "busy")],
  ["CPU", "num", (line) => h("span.load",
    h("span", { class: line.cpu < 0.0005 && "faint" }, percent(line.cpu < 0.0005 ? 0 : line.cpu)),
    h("span.meter", h("span", { style: `width: ${Math.min(line.cpu, 1) * 100}%` })))],
];

function tree({ pid, host, shards, snapshot }, _, all) {
  const facts = [`process ${pid} on ${host}`, all.length > 1 && plural(shards, "shard")];
  if (snapshot) facts.push(`CPU ${percent(snapshot.cpu)}`, `loop lag ${duration(snapshot.lag, 2)}`);
  return card(TITLE, facts.filter(Boolean).join(" · "), snapshot
    ? table(COLUMNS, withGuides(snapshot.tree), "It has no actor, entity or run in memory.")
    : empty("It did not answer. Its event loop may be held up, or the store cannot be written."));
}

export function trees(processes) {
  if (!processes) return card(TITLE, null, h("div.loading"));
  if (!processes.length) return card(TITLE, null, empty("No process has this store open."));
  return processes.map(tree);
}
