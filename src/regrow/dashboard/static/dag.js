// A graph's run, drawn: each node in the colour of its status, and the critical path in bold.

import { h } from "./dom.js";
import { count, duration } from "./format.js";
import { layOut } from "./layout.js";
import { card, empty, tone } from "./parts.js";

const SMALLEST_SCALE = 0.7; // below which it scrolls instead

const ruler = document.createElement("canvas").getContext("2d");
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
    onkeydown: called ? ({ key }) => void (key === "Enter" && choose(node.call)) : null,
  },
    h("title", `${node.name}: ${node.status}${node.seconds == null ? "" : `, ${duration(node.seconds)}`}`),
    h("rect", { width, height, rx: roomy ? 8 : height / 4 }),
    !dense && [
      h("circle", { cx: 16, cy: middle, r: 4 }),
      h("text.name", { x: 27, y: middle + 4.5 }, fitted(node.name, width - 34)),
      roomy && h("text.caption", { x: 27, y: 37 }, caption(node)),
    ]);
}

/** `opened` goes under the picture. */
export function dag({ id, created, graph }, chosen, choose, opened) {
  if (!graph.length) return card("Graph", null, empty("It has no nodes."));
  if (laidOut.run !== id + created) laidOut = { run: id + created, ...layOut(graph) };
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
    h("div.canvas", h("svg.dag", { class: dense && "dense", viewBox: `0 0 ${width} ${height}`, style },
      lines("", (edge) => !edge.gate && !onPath(edge)),
      lines("gate", (edge) => edge.gate && !onPath(edge)),
      graph.map((node) => box(node, laidOut, chosen, choose)),
      lines("critical", onPath))),
    opened);
}
