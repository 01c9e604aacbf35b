// Throughput, latency and errors of the runs that ended, interval by interval.

import { h } from "./dom.js";
import { count, duration, moment, percent, plural, seconds, short } from "./format.js";
import { card } from "./parts.js";

const HEIGHT = 100;

/** A round number no smaller than `most`, whose half is round too. */
function ceiling(most) {
  const power = 10 ** Math.floor(Math.log10(most));
  return power * [1, 2, 3, 4, 6, 8, 10].find((step) => step * power >= most);
}

function wholeCeiling(most) {
  const top = ceiling(Math.max(most, 2));
  return top + (top % 2);
}

function timeCeiling(most) {
  const unit = [86400, 3600, 60].find((size) => most >= size) ?? 1;
  return unit * ceiling(most / unit || 1);
}

function bars(points, top, value, tone) {
  return points.map((point, at) => {
    const height = value(point) && Math.max((value(point) / top) * HEIGHT, 1.5);
    return h("rect.bar", { class: tone, x: at + 0.14, width: 0.72, y: HEIGHT - height, height });
  });
}

/** A lone point is a dot, since the ends of a stroke are round. */
function line(points, top, value, tone) {
  const d = points.map((point, at) => {
    if (value(point) == null) return "";
    const place = `${at + 0.5} ${HEIGHT - (value(point) / top) * HEIGHT}`;
    return at && value(points[at - 1]) != null ? `L${place}` : `M${place}h0`;
  });
  return h("path.curve", { class: tone, d: d.join("") });
}

function chart({ title, legend, headline, caption, points, top, spell, marks, tip }) {
  const span = points.length * (seconds(points[1].start) - seconds(points[0].start));
  const hints = points.map((point, x) =>
    h("rect.hint", { x, y: 0, width: 1, height: HEIGHT }, h("title", `${moment(point.start)}\n${tip(point)}`)));
  const viewBox = `0 0 ${points.length} ${HEIGHT}`;
  return card(title, legend?.map(([label, tone]) => h("span.key", { class: tone }, label)),
    h("p.headline", h("strong", headline), caption),
    h("div.chart",
      h("div.y", [top, top / 2, 0].map((value) => h("span", spell(value)))),
      h("svg", { viewBox, preserveAspectRatio: "none", role: "img", "aria-label": `${title}: ${headline} ${caption}` },
        [0, HEIGHT / 2, HEIGHT].map((y) => h("line.grid", { x1: 0, x2: points.length, y1: y, y2: y })),
        marks, hints),
      h("div.x", h("span", `${duration(span)} ago`), h("span", "now"))));
}

export function charts(points) {
  if (!points) return ["Throughput", "Latency", "Errors"].map((title) => card(title, null, h("div.loading")));
  const width = seconds(points[1].start) - seconds(points[0].start);
  const ended = (point) => point.completed + point.failed + point.cancelled;
  const sum = (value) => points.reduce((total, point) => total + value(point), 0);
  const most = (value) => Math.max(...points.map((point) => value(point) ?? 0));
  const [failed, p50, p95] = ["failed", "p50", "p95"].map((name) => (point) => point[name]);
  const [runs, slowest, errors] = [wholeCeiling(most(ended)), timeCeiling(most(p95)), wholeCeiling(most(failed))];
  const latest = points.findLast((point) => point.p50 != null);
  const each = duration(width).replace(/^1 /, "");
  return [
    chart({
      title: "Throughput", legend: [[`runs per ${each}`, "good"]],
      headline: count(sum(ended)), caption: "runs ended",
      points, top: runs, spell: short, marks: bars(points, runs, ended, "good"),
      tip: (point) => `${plural(ended(point), "run")} ended`,
    }),
    chart({
      title: "Latency", legend: [["median", "busy"], ["95th percentile", "idle"]],
      headline: latest ? duration(latest.p50) : "–", caption: latest ? "latest median" : "no run completed",
      points, top: slowest, spell: duration,
      marks: [line(points, slowest, p95, "idle"), line(points, slowest, p50, "busy")],
      tip: (point) => point.p50 == null ? "No run completed"
        : `Median ${duration(point.p50)}, 95th percentile ${duration(point.p95)}`,
    }),
    chart({
      title: "Errors", legend: [[`failed runs per ${each}`, "bad"]],
      headline: percent(sum(failed) / (sum(ended) || 1)), caption: `${plural(sum(failed), "run")} failed`,
      points, top: errors, spell: short, marks: bars(points, errors, failed, "bad"),
      tip: (point) => `${count(point.failed)} of ${plural(ended(point), "run")} failed`,
    }),
  ];
}
