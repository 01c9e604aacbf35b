// Topics with their subscriptions, schedules with their ticks, and limits with their groups.

import { address } from "./client.js";
import { h } from "./dom.js";
import { count, moment, plural } from "./format.js";
import { card, empty, figure, heading, pager, runLink, table, when } from "./parts.js";

const unlisted = (number, what) => number > 0 && h("p.empty", `${count(number)} more ${what} are not listed.`);

/** A page that lists things by name. `content` is given the rows, if there are any. */
const byName = (name, title, nothing, content) => ({
  title,
  stored: true,
  parts: ({ after }) => ({ page: [name, { after }] }),
  draw: ({ asked, data: { page } }) => [
    heading(title),
    page && (page.rows.length ? content(page.rows) : h("section.card", empty(nothing))),
    page && pager(name, asked, page),
  ],
});

const SUBSCRIPTION_COLUMNS = [
  ["Subscription", "clip mono wide", (each) => each.name],
  ["Lag", "num", (each) => figure(each.lag, "warn")],
  ["Oldest unread", "num", (each) => (each.oldest_unread ? when(each.oldest_unread) : h("span.faint", "none"))],
  ["Position", "num", (each) => count(each.position)],
];

export const topics = byName("topics", "Topics", "No durable topic has an event or a subscription.", (rows) =>
  rows.map((topic) => card(topic.name,
    [plural(topic.events, "stored event"), topic.last_event && [" · the last ", when(topic.last_event)]],
    table(SUBSCRIPTION_COLUMNS, topic.subscriptions, "It has no subscription.", (each) => each.name),
    unlisted(topic.total_subscriptions - topic.subscriptions.length, "subscriptions"))));

const SCHEDULE_COLUMNS = [
  ["Schedule", "clip", ({ name }) => h("a.mono", { href: address("schedule", { name }), title: name }, name)],
  ["Workflow", "clip narrow", ({ workflow }) => workflow && h("a", { href: address("runs", { workflow }) }, workflow)],
  ["Times", "clip mono", (each) => each.times],
  ["Kind", "faint", (each) => (each.stored ? "stored" : "declared")],
  ["Last run", "clip narrow titled", (each) => each.last_run && runLink(each.last_run)],
  ["Next tick", "num", (each) => each.next_tick && when(each.next_tick)],
];

export const schedules = byName("schedules", "Schedules", "There is no schedule.", (rows) =>
  h("section.card", table(SCHEDULE_COLUMNS, rows, null, (each) => each.name)));

const TICK_COLUMNS = [
  ["Tick", "", (each) => moment(each.due)],
  ["What came of it", "wrap", (each) => (each.run ? runLink(each.run) : h("span.faint", `Skipped. ${each.skipped}`))],
];

export const schedule = {
  title: "Schedule",
  tab: "schedules",
  parts: ({ name }) => ({ ticks: ["ticks", { name }] }),
  draw: ({ asked, data: { ticks } }) => [
    h("div.heading", h("h1.mono", asked.name)),
    ticks && card("Latest ticks", null, table(TICK_COLUMNS, ticks, "It has not ticked yet.", (each) => each.due)),
  ],
};

const paused = (until) => until && h("span.pill.warn", "paused, resumes ", when(until));

const GROUP_COLUMNS = [
  ["Group", "clip wide", ({ group, paused_until }) => [
    group == null ? h("span.faint", "no group") : h("a.mono", { href: address("runs", { group }), title: group }, group),
    " ", paused(paused_until)]],
  ["Held", "num", (each) => figure(each.held, "busy")],
  ["Waiting", "num", (each) => figure(each.waiting, "warn")],
];

export const limits = byName("limits", "Limits", "No limit has been used.", (rows) =>
  rows.map((limit) => card(limit.name,
    [paused(limit.paused_until), ` ${limit.allows} · ${count(limit.held)} held · ${count(limit.waiting)} waiting`],
    table(GROUP_COLUMNS, limit.groups, "Nothing holds it or waits for it.", (each) => each.group ?? ""),
    unlisted(limit.total_groups - limit.groups.length, "groups"))));
