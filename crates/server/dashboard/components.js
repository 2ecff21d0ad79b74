// The elements that several views use.

import { address } from "./api.js";
import { element, go, h } from "./dom.js";
import { amount, msSince, number, span } from "./format.js";

export const STATES = /** @type {const} */ (["succeeded", "failed", "cancelled", "running", "waiting"]);

/** @param {string} href @param {Child[]} text */
export const link = (href, ...text) => element("a", { href }, text);

/** @param {number} id */
export const jobLink = (id) => link(`/jobs/${id}`, `job\u00a0${id}`);

/** @param {string} path @param {string} [text] */
export const queueLink = (path, text = path) => link(`/queues/${encodeURIComponent(path)}`, text);

/** The current URL, with some parameters changed. @param {Parameters<typeof address>[1]} changes */
export const here = (changes) =>
  address(location.pathname, { ...Object.fromEntries(new URLSearchParams(location.search)), ...changes });

/** @param {string} state @param {string} [text] */
export const badge = (state, text = state) => h(`span.badge.${state}`, text);

/** @param {string} time */
export const ago = (time) =>
  element("time", { datetime: time, title: new Date(time).toLocaleString() }, `${span(msSince(time))}\u00a0ago`);

/** @param {string} time */
export const date = (time) => element("time", { datetime: time }, new Date(time).toLocaleString());

/** @param {Child[]} text */
export const nothing = (...text) => h("p.nothing", text);

/** @param {string} title @param {Child[]} content */
export const section = (title, ...content) => element("section", { "aria-label": title }, h("h2", title), content);

/** @param {number} part @param {number} whole */
export const percent = (part, whole) => `${whole > 0 ? Math.min((100 * part) / whole, 100).toFixed(2) : 0}%`;

/**
 * @template T
 * @param {T[]} rows
 * @param {Record<string, (row: T) => Child>} columns keyed by heading and any classes, as in `Size.number`
 * @param {Child} [ifEmpty]
 */
export function table(rows, columns, ifEmpty) {
  if (rows.length === 0) return ifEmpty;
  const all = Object.entries(columns).map(([heading, cell]) => ({
    cell,
    title: heading.split(".")[0],
    classes: heading.replace(/^[^.]*/, ""),
  }));
  const head = h(
    "tr",
    all.map(({ title, classes }) => element(`th${classes}`, { scope: "col" }, title)),
  );
  const body = rows.map((row) =>
    h(
      "tr",
      all.map(({ cell, classes }) => h(`td${classes}`, cell(row))),
    ),
  );
  return element("div.scroll", { tabindex: 0 }, h("table", h("thead", head), h("tbody", body)));
}

/** @param {string} resource @param {Api["Resources"]} usage @param {Api["Resources"]} capacity */
export function usageBar(resource, usage, capacity) {
  const [used, whole] = [usage[resource] ?? 0, capacity[resource] ?? 0];
  const bar = element(
    "svg.bar.short",
    { "aria-hidden": "true" },
    element("rect.used", { width: percent(used, whole), height: "100%" }),
  );
  return whole > 0 && h("span.beside", bar, `${amount(resource, used)}\u00a0/\u00a0${amount(resource, whole)}`);
}

/** @param {Api["TaskCounts"]} counts */
export function progress(counts) {
  const present = STATES.filter((state) => counts[state] > 0);
  const total = present.reduce((sum, state) => sum + counts[state], 0);
  let before = 0;
  const parts = present.map((state) => {
    before += counts[state];
    return element(`rect.${state}`, {
      x: percent(before - counts[state], total),
      width: percent(counts[state], total),
      height: "100%",
    });
  });
  return h(
    "span.beside",
    element("svg.bar.short", { "aria-hidden": "true" }, parts),
    present.map((state) => `${number(counts[state])}\u00a0${state}`).join(", "),
  );
}

/** A form whose fields are parameters of the page's URL. @param {Child[]} fields */
export function filters(...fields) {
  /** @param {Event} event */
  const apply = (event) => {
    event.preventDefault();
    const entries = [...new FormData(/** @type {HTMLFormElement} */ (event.currentTarget))];
    go(here({ from: null, ...Object.fromEntries(entries.map(([name, value]) => [name, String(value).trim()])) }));
  };
  return element(
    "form.filters",
    { onsubmit: apply, onchange: apply },
    fields,
    element("button", { hidden: true }, "Apply"),
  );
}

/** @param {string} label @param {string} name @param {URLSearchParams} query @param {string} [placeholder] */
export const field = (label, name, query, placeholder) =>
  h("label", label, element("input", { type: "search", name, value: query.get(name) ?? "", placeholder }));

/** @param {string} label @param {string} name @param {string | null} chosen @param {readonly string[]} values @param {(value: string) => string} [describe] */
export function choice(label, name, chosen, values, describe = (value) => value || "any") {
  return h(
    "label",
    label,
    element(
      "select",
      { name },
      values.map((value) => element("option", { value, selected: value === (chosen ?? "") }, describe(value))),
    ),
  );
}

/** @param {URLSearchParams} query @param {string} [since] what the view shows if no start is given */
export const dateFields = (query, since = "2026-12-01 or 30d") => [
  field("Since", "since", query, since),
  field("Until", "until", query, "now"),
];

/** @param {URLSearchParams} query @param {string | null} next */
export const pages = (query, next) =>
  h(
    "p.pages",
    query.has("from") && link(here({ from: null }), "First page"),
    next !== null && link(here({ from: next }), "Next page"),
  );
