// A graph's run, drawn: each node in the colour of its status, and the critical path in bold.

import { h } from "./dom.js";
import { count, duration } from "./format.js";
import { layOut } from "./layout.js";
import { card, empty, labelled, tone } from "./parts.js";

const SMALLEST_SCALE = 0.7; // below which it scrolls instead

const ruler = document.createElement("canvas").getContext("2d");
const MOST_FAILURES_NAMED = 20;
let laidOut = {};

/** Names in one graph often differ only at their ends, so the middle gives way. */
function fitted(name, room) {
  ruler.font = `600 13px ${getComputedStyle(document.body).fontFamily}`;
  const letters = [...name];
  let label = name;
  for (let kept = Math.min(letters.length - 1, 40); ruler.measureText(label).width > room && kept > 1; kept--) {
    label = `${letters.slice(0, Math.ceil(kept / 2)).join("")}…${letters.slice(-Math.floor(kept / 2)).join("")}`;
  }
  return label;
}

function caption(node) {
  const timed = node.status === "completed" && node.seconds != null;
  return [timed ? duration(node.seconds) : node.status, node.attempts > 1 && `×${node.attempts}`, node.fell_back && "fallback"]
    .filter(Boolean).join(" · ");
}

function box(node, { dense, roomy, size: { width, height }, slots }, chosen, choose) {
  const { x, y } = slots.get(node.name);
  const middle = roomy ? 17 : height / 2;
  const called = node.call != null;
  const marks = { critical: node.critical, chosen: called && node.call === chosen, hollow: ["unreached", "skipped"].includes(node.status) };
  return h("g.node", {
    class: [tone(node.status), ...Object.keys(marks).filter((mark) => marks[mark])].join(" "),
    transform: `translate(${x} ${y - height / 2})`,
    role: called ? "button" : "img",
    tabindex: called && !dense && 0,
    onclick: called ? () => choose(node.call) : null,
    onkeydown: called ? (event) => {
      if (!["Enter", " "].includes(event.key)) return;
      event.preventDefault();
      choose(node.call);
    } : null,
  },
    h("title", `${node.name}: ${node.status}${node.seconds == null ? "" : `, ${duration(node.seconds)}`}`),
    h("rect", { width, height, rx: roomy ? 8 : height / 4 }),
    !dense && [
      h("circle", { cx: 16, cy: middle, r: 4 }),
      h("text.name", { x: 27, y: middle + 4.5 }, fitted(node.name, width - 34)),
      roomy && h("text.caption", { x: 27, y: 37 }, caption(node)),
    ]);
}

/** The nodes that need a person, the worst first. */
export const failures = (graph) =>
  ["failed", "stuck", "retrying"].flatMap((status) => graph.filter((node) => node.status === status));

/** Scroll the picture to a node, once for each, so that a refresh does not undo the user's scrolling. */
function centre(canvas, name) {
  if (name == null || canvas.centred === name) return;
  canvas.centred = name;
  const { x, y } = laidOut.slots.get(name);
  const point = new DOMPoint(x + laidOut.size.width / 2, y).matrixTransform(canvas.firstChild.getScreenCTM());
  const { left, top, width, height } = canvas.getBoundingClientRect();
  canvas.scrollBy(point.x - left - width / 2, point.y - top - height / 2);
}

function names(label, nodes, chosen, choose, unlisted = 0) {
  const item = (node) => h("li", h("button.named", {
    type: "button", class: tone(node.status), "aria-pressed": String(node.call === chosen), onclick: () => choose(node.call),
  }, h("i.dot"), node.name, node.seconds != null && h("span.faint", ` ${duration(node.seconds)}`)));
  return nodes.length > 0 && labelled(label, h("ol.nodes", { "aria-label": label },
    nodes.map(item), unlisted > 0 && h("li.faint", `${count(unlisted)} more`)));
}

/** `opened` goes under the picture. */
export function dag({ graph }, chosen, choose, opened) {
  if (!graph.length) return card("Graph", null, empty("It has no nodes."));
  // A deploy can change the nodes of a run that is being watched.
  const shape = JSON.stringify(graph.map((node) => [node.name, node.parents, node.when]));
  if (laidOut.shape !== shape) laidOut = { shape, ...layOut(graph) };
  const failed = failures(graph);
  const focus = graph.find((node) => node.call != null && node.call === chosen)
    ?? failed[0] ?? graph.find((node) => ["running", "waiting"].includes(node.status));
  const { dense, edges, width, height } = laidOut;
  const critical = graph.filter((node) => node.critical);
  const following = new Map(critical.map((node, at) => [node.name, critical[at + 1]?.name]));
  const onPath = (edge) => following.get(edge.from) === edge.to;
  const lines = (kind, wanted) => h("path.edge", { class: kind, d: edges.filter(wanted).map((edge) => edge.path).join("") });
  const tally = Map.groupBy(graph, (node) => node.status);
  const legend = [
    [...tally].map(([status, nodes]) => h("span.key", { class: tone(status) }, `${count(nodes.length)} ${status}`)),
    critical.length > 0 && h("span.key.path", "critical path"),
  ];
  const style = `max-width: ${width}px; min-width: ${width * SMALLEST_SCALE}px`;
  return card("Graph", legend,
    failed.length > 0 && h("div.body", names("In trouble", failed.slice(0, MOST_FAILURES_NAMED), chosen, choose,
      failed.length - MOST_FAILURES_NAMED)),
    h("div.canvas", { drawn: (canvas) => centre(canvas, focus?.name) }, h("svg.dag", { class: dense && "dense", viewBox: `0 0 ${width} ${height}`, style },
      lines("", (edge) => !edge.gate && !onPath(edge)),
      lines("gate", (edge) => edge.gate && !onPath(edge)),
      graph.map((node) => box(node, laidOut, chosen, choose)),
      lines("critical", onPath))),
    opened,
    critical.length > 0 && h("div.body", names("Critical path", critical, chosen, choose)));
}
