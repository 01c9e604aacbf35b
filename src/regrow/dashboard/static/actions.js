// The commands that a run can be given, and the dialog that confirms one and takes the token.

import { command } from "./client.js";
import { h, patch } from "./dom.js";
import { tone } from "./parts.js";

const TOKEN = `regrow token for ${location.pathname}`;
const LIVE = ["pending", "running", "waiting", "paused", "undoing", "stuck"];

// Each one's label, the statuses in which it makes sense, and what it does.
const ACTIONS = {
  signal: ["Signal", LIVE, "The run checks the value against the signal's type when it waits for it."],
  pause: ["Pause", ["pending", "running", "waiting", "undoing"], "Its running steps finish, and no more start."],
  resume: ["Resume", ["paused"], "It goes on from where it was paused."],
  retry: ["Retry", ["stuck", "failed"], "Its failed steps get fresh attempts. Completed ones are kept."],
  cancel: ["Cancel", LIVE, "Its pending calls are cancelled, and then its undo actions run."],
  abandon: ["Abandon", LIVE, "It ends as cancelled at once. No code runs, and nothing is undone."],
};

const grave = (action) => ["cancel", "abandon"].includes(action) && "danger";
const field = (label, input) => h("label", h("span", label), input);

function fields(run, action) {
  const awaited = run.calls.findLast((call) => call.kind === "wait" && call.status === "waiting");
  return [
    action === "signal" && [
      field("Name", h("input", { name: "signal", required: true, value: awaited?.name ?? "" })),
      field("Value, as JSON", h("textarea.mono", { name: "json", rows: 4, required: true, spellcheck: "false" })),
    ],
    action === "retry" && h("label.check", h("input", { type: "checkbox", name: "accept" }),
      "Go on even where the code no longer matches the journal"),
    field("Token", h("input", {
      type: "password", name: "token", required: true, pattern: "[!-~]+", autocomplete: "off",
      value: sessionStorage.getItem(TOKEN) ?? "",
    })),
  ];
}

function ask(run, action, refresh) {
  const dialog = document.getElementById("dialog");
  const [label, , effect] = ACTIONS[action];
  const inputs = fields(run, action);
  const key = Symbol(action);

  async function onsubmit(event) {
    event.preventDefault();
    const { signal, json, accept, token } = event.target.elements;
    const form = { id: run.id, action, name: signal?.value, value: json?.value, accept_changes: accept?.checked };
    draw({ sending: true });
    let receipt;
    try {
      receipt = await command(form, token.value);
      sessionStorage.setItem(TOKEN, token.value);
    } catch (error) {
      receipt = { outcome: "refused", text: error.message };
    }
    if (dialog.firstChild.described.key === key) draw({ receipt });
    refresh();
  }

  function draw({ sending, receipt }) {
    const done = receipt && receipt.outcome !== "refused";
    patch(dialog, h("form", { key, onsubmit },
      h("h2", `${label} `, h("span.mono", run.id)),
      h("div.fields", { hidden: done }, h("p.faint", effect), inputs),
      receipt && h("p.receipt", { class: tone(receipt.outcome), role: "status" }, receipt.text),
      h("div.tools",
        h("button.button", { type: "button", onclick: () => dialog.close() }, "Close"),
        !done && h("button.button.primary", { class: grave(action), disabled: sending },
          action === "signal" ? "Send signal" : `${label} run`))));
  }

  draw({});
  dialog.showModal();
}

export const buttons = (run, refresh) =>
  Object.entries(ACTIONS).filter(([, [, statuses]]) => statuses.includes(run.status)).map(([action, [label]]) =>
    h("button.button", { key: action, type: "button", class: grave(action), onclick: () => ask(run, action, refresh) }, label));
