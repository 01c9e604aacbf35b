// One command for all that match a list's filter: a count first, then batch by batch.

import { failure, fields, grave } from "./actions.js";
import { command, get, keepToken } from "./client.js";
import { h, patch } from "./dom.js";
import { count, plural } from "./format.js";
import { tone } from "./parts.js";

// Each one's label, what it is given to, and what it does.
const ACTIONS = {
  retry: ["Retry", "run", "Those that are failed or stuck get fresh attempts."],
  cancel: ["Cancel", "run", "Those that have not ended are cancelled, and their undo actions run."],
  redeliver: ["Redeliver", "dead letter", "They are sent to their actors again, the oldest first."],
};

async function ask(action, filter, refresh) {
  const dialog = document.getElementById("dialog");
  const [label, noun, effect] = ACTIONS[action];
  const job = Object.fromEntries(Object.entries({ ...filter, action }).filter(([, value]) => value));
  const inputs = fields(action, []);
  const key = Symbol(action);
  const shown = () => dialog.open && dialog.firstChild.described.key === key;
  let progress = null;
  let words = null;

  async function onsubmit(event) {
    event.preventDefault();
    const { accept, token } = event.target.elements;
    const [accept_changes, given] = [accept?.checked, token.value];
    let receipt;
    try {
      while (shown() && !progress.done) { // so closing the dialog stops it
        draw({ sending: true });
        const answer = await command({ job, progress, accept_changes }, given, "order-all");
        keepToken(given);
        progress = answer.progress;
        receipt = { outcome: progress.given < progress.total || progress.more ? "unknown" : "taken", text: answer.text };
      }
    } catch (error) {
      receipt = failure(error);
    }
    if (shown()) draw({ receipt });
    refresh();
  }

  function draw({ sending, receipt }) {
    const open = progress && !progress.done;
    const through = progress ? progress.given + progress.skipped : 0;
    const many = progress && plural(progress.total, noun);
    patch(dialog, h("form", { key, onsubmit },
      h("h2", `${label} all that match`),
      progress ? h("p.counted", h("strong", many), ` to ${action} (`, h("span.mono", words), ")")
        : !receipt && h("p.faint", "Counting…"),
      h("div.fields", { hidden: !open || sending }, h("p.faint", effect), inputs),
      (sending || through > 0) && h("label", h("span", `${count(through)} of ${count(progress.total)}`),
        h("progress", { max: progress.total, value: progress.done ? progress.total : through })),
      receipt && h("p.receipt", { class: tone(receipt.outcome), role: "status" }, receipt.text),
      h("div.tools",
        h("button.button", { type: "button", onclick: () => dialog.close() }, sending ? "Stop" : "Close"),
        open && h("button.button.primary", { class: grave(action), disabled: sending },
          through && !sending ? "Go on" : `${label} ${many}`))));
  }

  draw({});
  dialog.showModal();
  let receipt;
  try {
    ({ progress, filter: words } = await get("bulk-count", job));
  } catch (error) {
    receipt = { outcome: "refused", text: error.message };
  }
  if (shown()) draw({ receipt });
}

export const forAll = (action, filter, refresh) =>
  h("button.button", { key: action, type: "button", class: grave(action), onclick: () => ask(action, filter, refresh) },
    `${ACTIONS[action][0]} all…`);
