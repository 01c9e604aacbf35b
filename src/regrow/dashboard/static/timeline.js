// A run's calls on one axis of time, with a bar for each attempt.

import { h } from "./dom.js";
import { duration, now, seconds } from "./format.js";
import { empty, tone } from "./parts.js";

const KINDS = { sleep: "sleep", wait: "signal", child: "child run", stop: "stop", question: "question", answer: "answer", timeout: "timeout" };
const ROUND = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400];

/** A round length of time, of which `length` holds up to six. */
function tickFor(length) {
  const least = length / 6;
  if (least >= 1 && least <= 86400) return ROUND.find((step) => step >= least);
  const unit = least < 1 ? 1 : 86400;
  const power = unit * 10 ** Math.floor(Math.log10(least / unit));
  return power * [1, 2, 5, 10].find((step) => step * power >= least);
}

/** `opened` goes under the chosen call. */
export function timeline(run, chosen, choose, opened) {
  if (!run.calls.length) return empty("It has made no call yet.");
  const present = run.ended ? seconds(run.ended) : now();
  const spanOf = ({ started, ended }) =>
    (started ?? ended) && [seconds(started ?? ended), ended ? seconds(ended) : present];
  const times = run.calls.flatMap((call) => spanOf(call) ?? []);
  const whole = run.calls.length === run.total_calls && run.generation === 1;
  const first = Math.min(...times, whole ? seconds(run.created) : present);
  const length = Math.max(Math.max(...times, first) - first, 1e-6);
  const share = (time) => `${(time / length) * 100}%`;
  const place = ([from, to]) => `left: ${share(from - first)}; width: ${share(Math.max(to - from, 0))}`;
  const tick = tickFor(length);
  const ticks = Array.from({ length: Math.floor((length * 0.96) / tick) + 1 }, (_, at) => at * tick);

  function bars(call, span) {
    const attempts = call.attempts.map((each) => h("i.span", {
      class: `${tone(each.status)} ${call.undo ? "undo" : ""}`, style: place(spanOf(each)),
      title: `Attempt ${each.number}: ${each.error ?? each.status}`,
    }));
    if (attempts.length) return [h("i.between", { style: place(span) }), attempts];
    const waits = ["sleep", "wait", "question", "timeout"].includes(call.kind) && call.status !== "failed";
    return h("i.span", { class: waits ? "idle soft" : tone(call.status), style: place(span), title: call.status });
  }

  function row(call) {
    const span = spanOf(call);
    const tries = call.attempts.at(-1)?.number ?? 0;
    const timed = call.started && (call.ended ? duration(span[1] - span[0]) : null);
    return [
      h("button.call", { type: "button", "aria-expanded": String(call.number === chosen), onclick: () => choose(call.number) },
        h("span.label", { title: call.name }, h("i.dot", { class: tone(call.status) }), h("span.name", call.name),
          call.undo && h("span.figure.undo", "undo"),
          ![undefined, call.name].includes(KINDS[call.kind]) && h("span.kind", KINDS[call.kind]), tries > 1 && h("span.figure.warn", `×${tries}`)),
        h("span.track", { style: `background-size: ${share(tick)} 100%` }, span && bars(call, span)),
        h("span.took", { class: !timed && "faint" }, timed || call.status)),
      call.number === chosen && opened,
    ];
  }

  return h("div.timeline",
    h("div.call.axis", h("span"), h("span.track", ticks.map((time) =>
      h("span", { style: `left: ${share(time)}` }, duration(time)))), h("span")),
    run.calls.map(row));
}
