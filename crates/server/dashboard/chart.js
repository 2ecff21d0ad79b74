// A queue's recent usage, with that of its children stacked inside it.

import { element, h } from "./dom.js";
import { amount, resourceName, span } from "./format.js";

const [WIDTH, HEIGHT] = [360, 100];
const SHORTEST_MS = 60_000;

/** Returns the usage at each time. @param {Api["HistoryView"]} history @param {string} resource @param {number[]} times */
function resample({ samples }, resource, times) {
  const starts = samples.map(({ time }) => Date.parse(time));
  let at = -1;
  return times.map((time) => {
    while ((starts[at + 1] ?? Infinity) <= time) at += 1;
    return samples[at]?.usage[resource] ?? 0;
  });
}

/** @param {Api["HistoryView"][]} histories the queue's, and then its children's @param {string} resource */
export function chart([own, ...children], resource) {
  const [first, last] = [own?.samples.at(0), own?.samples.at(-1)];
  if (!own || !first || !last || !["cpu", "memory", "gpu"].includes(resource)) return null;
  const end = Date.parse(last.time);
  const length = Math.max(end - Date.parse(first.time), SHORTEST_MS);
  // The last sample is the present. The times are shifted so that it gets a few columns.
  const times = Array.from({ length: WIDTH }, (_, x) => end - length + (length * (x + 4)) / WIDTH);
  const whole = resample(own, resource, times);
  const peak = Math.max(...whole);

  let sums = times.map(() => 0);
  const layers = children.map((child, at) => {
    const values = resample(child, resource, times);
    sums = sums.map((sum, x) => sum + (values[x] ?? 0));
    return { name: child.queue.slice(own.queue.length + 1), tone: `tone${at}`, tops: sums };
  });
  if (children.length === 0) layers.push({ name: own.queue, tone: "tone0", tops: whole });
  else if (whole.some((value, x) => value > (sums[x] ?? 0) * 1.001))
    layers.push({ name: "others", tone: "rest", tops: whole });

  const steps = (/** @type {number[]} */ tops) =>
    tops.map((top, x) => `V${(HEIGHT * (1 - top / (peak || 1))).toFixed(1)}H${x + 1}`).join("");
  const areas = layers
    .map(({ tone, tops }) => element(`path.${tone}`, { d: `M0 ${HEIGHT}${steps(tops)}V${HEIGHT}Z` }))
    .reverse();
  const caption = `${resourceName(resource)} in use over the last ${span(length)}: ${peak > 0 ? `at most ${amount(resource, peak)}` : "none"}`;
  return h(
    "figure",
    h("figcaption", caption),
    element(
      "svg.chart",
      { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": caption },
      areas,
    ),
    h(
      "div.axis",
      h("span", `${span(length)} ago`),
      h(
        "span.legend",
        layers.map(({ name, tone }) => h("span", h(`i.${tone}`), name)),
      ),
      h("span", "now"),
    ),
  );
}
