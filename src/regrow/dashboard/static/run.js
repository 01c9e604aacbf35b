// One run: why it stands where it does, its graph, and the timeline of its calls.

import { buttons } from "./actions.js";
import { address, adjust } from "./client.js";
import { dag, failures } from "./dag.js";
import { h } from "./dom.js";
import { chosenStream, questions, streams } from "./exchanges.js";
import { duration, moment, now, plural, seconds } from "./format.js";
import { COMMAND_COLUMNS } from "./lists.js";
import { card, code, fact, labelled, notice, pager, pill, runLink, site, table, tone, when } from "./parts.js";
import { timeline } from "./timeline.js";

function facts(run) {
  const length = (run.ended ? seconds(run.ended) : now()) - seconds(run.created);
  const labels = Object.entries(run.labels).map(([name, value]) =>
    h("a.chip.mono", { href: address("runs", { labels: JSON.stringify({ [name]: value }) }) }, `${name}=${value}`));
  return h("dl.facts",
    fact("Workflow", [h("a", { href: address("runs", { workflow: run.workflow }) }, run.workflow), ` v${run.version}`]),
    fact("Created", moment(run.created)),
    fact(run.ended ? "Took" : "So far", duration(length, run.ended ? 3 : 0)),
    !run.ended && fact("Deadline", when(run.deadline)),
    run.generation > 1 && fact("Generation", run.generation),
    run.parent != null && fact("Parent", runLink(run.parent)),
    run.group != null && fact("Group", h("a", { href: address("runs", { group: run.group }) }, run.group)),
    labels.length > 0 && fact("Labels", h("div.chips.small", labels)));
}

function details(call) {
  const attempts = table([
    ["#", "", (each) => each.number],
    ["Outcome", "", (each) => pill(each.status)],
    ["Error", "wrap", (each) => [each.error, site(each.site)]],
    ["Started", "num", (each) => moment(each.started)],
    ["Took", "num", (each) => each.ended && duration(seconds(each.ended) - seconds(each.started))],
  ], call.attempts);
  return h("div.body.details",
    h("p", pill(call.status), ` ${call.undo ? "undo " : ""}${call.kind} `, h("strong", call.name), " ",
      call.child != null && runLink(call.child), " ", h("span.faint.mono", call.site), call.note && ` (${call.note})`),
    call.attempts.some((each) => each.error) && attempts,
    h("div.halves",
      call.arguments !== "null" && labelled("Arguments", code(call.arguments)),
      call.result && labelled("Result", code(call.result))),
    call.traceback && labelled("Error", code(call.traceback)));
}

/** The number of the call that is open. A graph opens on its failure, until that is closed. */
function chosenCall(asked, report) {
  if (asked.call == null) return failures(report?.run?.graph ?? [])[0]?.call ?? null;
  return /^\d+$/.test(asked.call) ? Number(asked.call) : null;
}

export const run = {
  title: "Run",
  tab: "runs",
  parts(asked, _, { report }) {
    const number = chosenCall(asked, report);
    const stream = chosenStream(asked, report);
    return {
      report: ["run", { id: asked.id, after: asked.after }],
      call: number != null && ["call", { id: asked.id, number }],
      items: stream && ["stream", { id: asked.id, name: stream.name, after: asked.from }],
    };
  },
  draw({ asked, data: { report, call, items }, summary, refresh }) {
    if (!report) return null;
    const { run, why, more, previous, choices } = report;
    const [, opening, rest] = why.match(/^([^\n]*)(.*)$/s);
    const story = h("pre.why", { class: tone(run?.status), "aria-label": "Why" }, h("strong", opening), rest);
    if (!run) return [h("div.heading", h("h1.mono", asked.id)), story];
    const chosen = chosenCall(asked, report);
    const choose = (number) => adjust("run", { ...asked, call: number === chosen ? "none" : number });
    const opened = call?.number === chosen && details(call);
    return [
      h("div.heading",
        h("div.line", h("h1.mono", run.id), pill(run.status)),
        h("div.tools", summary.actions && buttons(run.id, choices, refresh))),
      facts(run),
      (run.status !== "completed" || why.includes("\n")) && story,
      summary.actions && notice(choices.no_retry),
      questions(report.questions),
      run.graph && dag(run, chosen, choose, opened),
      card("Timeline", plural(run.total_calls, "call"), timeline(run, chosen, choose, !run.graph && opened)),
      pager("run", { ...asked, call: null }, {
        previous: Number(asked.after) > 0 && { after: previous || null },
        next: more && { after: run.calls.at(-1).number },
      }),
      streams(asked, report, items),
      h("div.halves",
        card("Input", null, h("div.body", code(run.input))),
        run.status === "completed" && card("Result", null, h("div.body", code(run.result)))),
      run.audit.length > 0 && card("Commands", null, table(COMMAND_COLUMNS, run.audit)),
    ];
  },
};
