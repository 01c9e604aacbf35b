// The frame around the pages: which one is shown, and keeping it fresh.

import { tokenField } from "./actions.js";
import { actor } from "./actor.js";
import { address, get, here, keepToken, token } from "./client.js";
import { h, patch } from "./dom.js";
import { entities } from "./entities.js";
import { deadLetters, errors } from "./errors.js";
import { limits, schedule, schedules, topics } from "./features.js";
import { plural, setClock, short } from "./format.js";
import { audit, runs } from "./lists.js";
import { overview } from "./overview.js";
import { run } from "./run.js";

const REFRESH_MS = 2000;
const MOST_SCROLLS = 100;

// A page has `parts`, which name what it loads, and a `draw` that is called as each arrives.
// One that is `stored` needs a store. One with a `tab` has none of its own, and is shown under that.
const PAGES = {
  "": overview, runs, run, errors, entities, actor, "dead-letters": deadLetters, topics, schedules, schedule, limits, audit,
};
const TABS = Object.keys(PAGES).filter((page) => PAGES[page].tab == null);

const scrolls = new Map(); // how far down each entry of the browser's history was left
let summary = null;
let view = null;

function bar() {
  const badges = { errors: summary?.statuses?.stuck, "dead-letters": summary?.dead_letters };
  const current = PAGES[view.page].tab ?? view.page;
  const tab = (page) =>
    h("a", { href: address(page), "aria-current": page === current && "page" },
      PAGES[page].title, badges[page] > 0 && h("span.badge", short(badges[page])));
  const workers = summary?.workers;
  const [tone, state] = view.problems.summary ? ["bad", "no answer"]
    : workers === 0 ? ["warn", "service down"]
    : workers ? ["good", plural(workers, "process", "processes")] : [];
  return [
    h("a.brand", { href: address("") }, h("img", { src: "static/icon.svg", alt: "" }), "regrow"),
    h("nav", TABS.filter((page) => summary?.store !== null || !PAGES[page].stored).map(tab)),
    h("div.about",
      h("span.store.mono", { title: summary?.store }, summary?.store),
      summary && !summary.actions && h("span.pill.plain.bare", "read-only"),
      state && h("span.pill", { class: tone }, state),
      summary?.private && h("button.button.small", { type: "button", onclick: () => useToken(null) }, "Lock")),
  ];
}

function useToken(value) {
  keepToken(value);
  summary = null;
  view.data = {};
  navigate();
}

/** It takes the page's place when the server wants the token. */
function tokenForm({ text, wrong }) {
  const onsubmit = (event) => {
    event.preventDefault();
    useToken(event.target.elements.token.value);
  };
  return h("form.card.unlock", { key: "unlock", onsubmit, drawn: (form) => form.elements.token.focus() },
    h("p", text), tokenField(""),
    wrong && h("p.receipt.bad", { role: "alert" }, "That is not this dashboard's token."),
    h("button.button.primary", "Unlock"));
}

const aimedList = () =>
  matchMedia("(hover)").matches ? document.querySelector(":is(tbody, .troubles) :is(a, button):hover")?.closest("tbody, .troubles") : null;

/** In a `routine` refresh a list holds still under the pointer, or a click could hit another row. */
function draw({ routine } = {}) {
  const page = PAGES[view.page];
  const problems = [...new Set(Object.values(view.problems))];
  const held = routine ? aimedList() : null;
  document.title = `${view.asked.id ?? view.asked.path ?? view.asked.name ?? page.title} · regrow`;
  patch(document.getElementById("bar"), bar());
  patch(document.getElementById("page"), view.locked ? tokenForm(view.locked) : [
    h("div.problems", problems.map((text) => h("p.problem", { role: "alert" }, text))),
    h("div.stack", { key: view.subject }, summary && page.draw({ ...view, summary, refresh })),
    held && h("p.paused", { role: "status" }, "This list is paused while the pointer is on one of its links."),
  ], held);
  view.held = held;
}

function lock(text, part) {
  view.locked ??= { text, wrong: token() != null };
  if (part === "summary") summary = null;
  keepToken(null);
  document.getElementById("dialog").close();
  draw();
}

/** Load one part, unless it is on its way already. A slow part holds up no other. */
async function load(name, request) {
  const asking = view;
  if (asking.locked || asking.loading.has(name)) return;
  const question = JSON.stringify(request);
  const routine = asking.questions[name] === question || name === "summary";
  asking.questions[name] = question;
  asking.loading.add(name);
  try {
    asking.data[name] = await get(...request);
    delete asking.problems[name];
    if (name === "summary") {
      summary = asking.data.summary;
      setClock(summary.now);
    }
  } catch (error) {
    if (error.status === 401 && error.ours) return asking === view && lock(error.message, name);
    asking.problems[name] = error.message;
    // What is left of another question must not pass for the answer to this one.
    if (error.status === 404 || !routine) delete asking.data[name];
  }
  asking.loading.delete(name);
  if (asking !== view) return;
  loadParts({ all: false });
  draw({ routine });
  if (view.scroll != null && !view.loading.size) {
    scrollTo(0, view.scroll);
    view.scroll = null;
  }
}

/** Unless `all`, only those that have not been asked for yet, as when one depends on another. */
function loadParts({ all }) {
  if (!summary) return;
  for (const [name, request] of Object.entries(PAGES[view.page].parts(view.asked, summary, view.data))) {
    if (!request) delete view.problems[name];
    else if (all || view.questions[name] !== JSON.stringify(request)) load(name, request);
  }
}

function refresh() {
  load("summary", ["summary"]);
  loadParts({ all: true });
}

function navigate() {
  const { page: named, asked } = here();
  const page = Object.hasOwn(PAGES, named) ? named : "";
  const subject = JSON.stringify([page, asked.id, asked.path, asked.name]);
  const position = JSON.stringify([subject, asked.after, asked.before]);
  if (view) scrolls.set(view.entry, scrollY);
  if (scrolls.size > MOST_SCROLLS) scrolls.delete(scrolls.keys().next().value);
  if (history.state == null) history.replaceState(Math.random(), "");
  if (view?.subject !== subject) document.getElementById("dialog").close();
  if (view?.position !== position) scrollTo(0, 0);
  view = {
    page, asked, subject, position, entry: history.state, scroll: scrolls.get(history.state),
    // Within a page the old data stays until the new has come, so that nothing flickers.
    data: view?.subject === subject ? { ...view.data } : {},
    problems: {}, questions: {}, loading: new Set(),
  };
  draw();
  refresh();
}

const refreshIfSeen = () => document.hidden || refresh();

history.scrollRestoration = "manual"; // the browser would do it before the rows have come
addEventListener("hashchange", navigate);
document.addEventListener("visibilitychange", refreshIfSeen);
document.addEventListener("pointerout", () =>
  requestAnimationFrame(() => view.held && !aimedList() && draw()));
setInterval(refreshIfSeen, REFRESH_MS);
navigate();
