// The frame around the pages: which one is shown, and keeping it fresh.

import { address, get, here } from "./client.js";
import { h, patch } from "./dom.js";
import { plural, setClock, short } from "./format.js";
import { audit, deadLetters, entities, errors, runs } from "./lists.js";
import { overview } from "./overview.js";
import { run } from "./run.js";

const REFRESH_MS = 2000;

// A page has `parts`, which name what it loads, and a `draw` that is called as each arrives.
const PAGES = { "": overview, runs, run, errors, entities, "dead-letters": deadLetters, audit };
const TABS = ["", "runs", "errors", "entities", "dead-letters", "audit"];

let summary = null;
let view = null;

function bar() {
  const badges = { errors: summary?.statuses?.stuck, "dead-letters": summary?.dead_letters };
  const current = view.page === "run" ? "runs" : view.page;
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
      state && h("span.pill", { class: tone }, state)),
  ];
}

function draw() {
  const page = PAGES[view.page];
  const problems = [...new Set(Object.values(view.problems))];
  document.title = `${view.asked.id ?? page.title} · regrow`;
  patch(document.getElementById("bar"), bar());
  patch(document.getElementById("page"), [
    h("div.problems", problems.map((text) => h("p.problem", { role: "alert" }, text))),
    h("div.stack", { key: view.page }, summary && page.draw({ ...view, summary, refresh })),
  ]);
}

/** Load one part, unless it is on its way already. A slow part holds up no other. */
async function load(name, request) {
  const asking = view;
  if (asking.loading.has(name)) return;
  asking.loading.add(name);
  try {
    asking.data[name] = await request();
    delete asking.problems[name];
  } catch (error) {
    asking.problems[name] = error.message;
    if (error.status === 404) delete asking.data[name];
  }
  asking.loading.delete(name);
  if (asking === view) draw();
}

async function refresh() {
  const counted = load("summary", async () => {
    summary = await get("summary");
    setClock(summary.now);
  });
  if (!summary) await counted;
  if (!summary) return;
  for (const [name, request] of Object.entries(PAGES[view.page].parts(view.asked, summary))) {
    if (request) load(name, () => get(...request));
  }
}

function navigate() {
  const { page: named, asked } = here();
  const page = Object.hasOwn(PAGES, named) ? named : "";
  // Within a page the old data stays until the new has come, so that nothing flickers.
  const same = view?.page === page && view.asked.id === asked.id;
  if (!same) scrollTo(0, 0);
  view = { page, asked, data: same ? { ...view.data } : {}, problems: {}, loading: new Set() };
  draw();
  refresh();
}

// A list holds still while the pointer is on one of its links, or a click could hit another run.
const aiming = () => document.querySelector(":is(tbody, .troubles) a:hover") && matchMedia("(hover)").matches;
const refreshIfSeen = () => document.hidden || aiming() || refresh();

addEventListener("hashchange", navigate);
document.addEventListener("visibilitychange", refreshIfSeen);
setInterval(refreshIfSeen, REFRESH_MS);
navigate();
