// Each live process's supervision tree, with its entities and runs in memory.

import { address } from "./client.js";
import { h } from "./dom.js";
import { count, duration, percent, plural } from "./format.js";
import { card, empty, figure, pill, table } from "./parts.js";

const TITLE = "Supervision tree";
const OPENED_AT_ONCE = 200;
const MOST_OPENED = 5000;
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

/** For each path in the address's `open`, how many of its children to show. */
function openedIn(asked) {
  try {
    return { ...JSON.parse(asked.open ?? "{}") };
  } catch {
    return {}; // the server says what is wrong with it
  }
}

/** The line that stands for siblings that were left out. */
function more(line, asked) {
  const path = line.path.slice(0, -"/...".length) || "/";
  const opened = openedIn(asked);
  const label = `${count(line.count)} more`;
  if (Object.values(opened).reduce((a, b) => a + b, 0) >= MOST_OPENED) return h("span.faint", label);
  opened[path] = line.shownBefore + Math.min(line.count, OPENED_AT_ONCE);
  return h("a.more", { href: address("", { ...asked, open: JSON.stringify(opened) }) }, label);
}

/** Tell each line how many of its siblings come before it. */
function numbered(lines) {
  const seen = [];
  return lines.map((line) => {
    seen.length = line.depth + 1;
    seen[line.depth] = (seen[line.depth] ?? 0) + 1;
    return { ...line, shownBefore: seen[line.depth] - 1 };
  });
}

function name(line, asked) {
  const href = line.kind === "run" ? address("run", { id: line.name })
    : line.kind === "workflow" ? address("runs", { workflow: line.name })
    : line.kind === "entities" ? address("entities", { kind: line.name }) : address("actor", { path: line.path });
  const label = line.kind === "more" ? more(line, asked)
    : h("a.name", { href, title: line.path, class: GROUPS.includes(line.kind) && "group" }, line.name);
  const kind = line.kind !== "more" && h("span.kind", line.kind);
  return h("div.branch", line.guides.map((guide) => h("i", { class: guide })), label, kind);
}

function doing(line) {
  if (line.kind === "more") return null;
  if (line.count != null) return h("span.faint", `${count(line.count)} in memory`);
  if (line.state !== "running") return h("span", { title: line.error }, pill(line.state), " ", h("span.faint", line.error));
  const last = line.error && h("span.faint", { title: line.error }, `last crash: ${line.error}`);
  if (line.message) return [h("i.dot.busy"), h("span.mono", `${line.message}() `), last];
  return [h("i.dot", { class: line.troubled ? "warn" : "good" }), line.error ? last : h("span.faint", "running")];
}

const columns = (asked) => [
  ["Actor", "tree", (line) => name(line, asked)],
  ["State", "clip", doing],
  ["Restarts", "num", (line) => figure(line.restarts, "warn")],
  ["Queued", "num", (line) => figure(line.queued, "busy")],
  ["CPU", "num", (line) => h("span.load",
    h("span", { class: line.cpu < 0.0005 && "faint" }, percent(line.cpu < 0.0005 ? 0 : line.cpu)),
    h("span.meter", h("span", { style: `width: ${Math.min(line.cpu, 1) * 100}%` })))],
];

function tree({ pid, host, shards, snapshot }, all, asked) {
  const facts = [`process ${pid} on ${host}`, all.length > 1 && plural(shards, "shard")];
  if (snapshot) facts.push(`CPU ${percent(snapshot.cpu)}`, `loop lag ${duration(snapshot.lag, 2)}`);
  const fold = asked.open && [" · ", h("a", { href: address("", { ...asked, open: null }) }, "Show fewer")];
  return card(TITLE, [facts.filter(Boolean).join(" · "), fold], snapshot
    ? table(columns(asked), withGuides(numbered(snapshot.tree)), "It has no actor, entity or run in memory.",
      (line) => `${line.kind} ${line.path}`)
    : empty("It did not answer. Its event loop may be held up, or the store cannot be written."));
}

export function trees(processes, asked) {
  if (!processes) return card(TITLE, null, h("div.loading"));
  if (!processes.length) return card(TITLE, null, empty("No process has this store open."));
  return processes.map((each) => tree(each, processes, asked));
}
