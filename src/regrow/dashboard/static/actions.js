// The commands that one run or dead letter can be given, and the dialog that confirms one and takes the token.

import { command, go, keepToken, token as keptToken } from "./client.js";
import { h, patch } from "./dom.js";
import { tone } from "./parts.js";

const UNSURE = "It may have gone through. Look at the audit record before you send it again.";

// Each one's label, and what it does. The server says which of them a run would take.
const ACTIONS = {
  signal: ["Signal", "The run checks the value against the signal's type when it waits for it."],
  pause: ["Pause", "Its running steps finish, and no more start."],
  resume: ["Resume", "It goes on from where it was paused."],
  retry: ["Retry", "Its failed steps get fresh attempts. Completed ones are kept."],
  cancel: ["Cancel", "Its pending calls are cancelled, and then its undo actions run."],
  abandon: ["Abandon", "It ends as cancelled at once. No code runs, and nothing is undone."],
  delete: ["Delete", "All that is stored of it and of its child runs is deleted for good."],
  redeliver: ["Redeliver", "It is sent to its actor again. If it fails again, it becomes a new dead letter."],
};

/** Only the dashboard's own refusal proves that a command was not stored. */
export function failure(error) {
  if (error.ours) return { outcome: error.status < 500 ? "refused" : "unknown", text: error.message };
  if (error.status >= 400 && error.status < 499 && error.status !== 408) return { outcome: "refused", text: error.message };
  return { outcome: "unknown", text: `${error.message} ${UNSURE}` };
}

export const grave = (action) => ["cancel", "abandon", "delete"].includes(action) && "danger";
const field = (label, input) => h("label", h("span", label), input);

export const tokenField = (value = keptToken()) => field("Token", h("input", {
  type: "password", name: "token", required: true, pattern: "[!-~]+", autocomplete: "off", value: value ?? "",
}));

export function fields(action, signals) {
  return [
    action === "signal" && [
      field("Name", h("input", { name: "signal", required: true, list: "signals", autocapitalize: "off", value: signals[0] ?? "" })),
      h("datalist", { id: "signals" }, signals.map((value) => h("option", { value }))),
      field("Value, as JSON", h("textarea.mono", { name: "json", rows: 4, required: true, spellcheck: "false" })),
    ],
    action === "retry" && h("label.check", h("input", { type: "checkbox", name: "accept" }),
      "Go on even where the code no longer matches the journal"),
    tokenField(),
  ];
}

function ask(id, action, signals, refresh) {
  const dialog = document.getElementById("dialog");
  const [label, effect] = ACTIONS[action];
  const inputs = fields(action, signals);
  const key = Symbol(action);
  let unanswered = null; // the last form, if nobody knows what came of it

  async function onsubmit(event) {
    event.preventDefault();
    const { signal, json, accept, token } = event.target.elements;
    const form = { id, action, name: signal?.value, value: json?.value, accept_changes: accept?.checked };
    if (signal) {
      // Under the same key, a signal that did go through is not delivered twice.
      const repeated = unanswered?.name === form.name && unanswered.value === form.value;
      form.key = repeated ? unanswered.key : crypto.getRandomValues(new Uint32Array(4)).join("-");
    }
    draw({ sending: true });
    let receipt;
    try {
      receipt = await command(form, token.value);
      keepToken(token.value);
    } catch (error) {
      receipt = failure(error);
    }
    if (receipt.outcome === "unknown") unanswered = form;
    if (dialog.firstChild.described.key === key) {
      draw({ receipt });
      if (action === "delete" && receipt.outcome === "taken") {
        const from = location.hash; // which has nothing left to show
        dialog.addEventListener("close", () => location.hash === from && go("runs"), { once: true });
      }
    }
    refresh();
  }

  function draw({ sending, receipt }) {
    const done = receipt && !["refused", "unknown"].includes(receipt.outcome);
    patch(dialog, h("form", { key, onsubmit },
      h("h2", `${label} `, h("span.mono", id)),
      h("div.fields", { hidden: done }, h("p.faint", effect), inputs),
      receipt && h("p.receipt", { class: tone(receipt.outcome), role: "status" }, receipt.text),
      h("div.tools",
        h("button.button", { type: "button", onclick: () => dialog.close() }, "Close"),
        !done && h("button.button.primary", { class: grave(action), disabled: sending },
          action === "signal" ? "Send signal" : `${label} ${action === "redeliver" ? "letter" : "run"}`))));
  }

  draw({});
  dialog.showModal();
}

export const buttons = (id, { actions, signals }, refresh) =>
  actions.map((action) => h("button.button", {
    key: action, type: "button", class: grave(action), onclick: () => ask(id, action, signals, refresh),
  }, ACTIONS[action][0]));
