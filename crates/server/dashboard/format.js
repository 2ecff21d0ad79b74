// Formats numbers, amounts and times.

const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
/** @type {[string, number][]} */
const TIME_UNITS = [
  ["d", 86400],
  ["h", 3600],
  ["m", 60],
  ["s", 1],
];
const [coarse, fine] = [{ maximumFractionDigits: 1 }, { maximumFractionDigits: 3 }].map(
  (digits) => new Intl.NumberFormat("en", digits),
);

/** @param {number} value */
export const number = (value) => (value < 10 ? fine : coarse)?.format(value) ?? "";

/** @param {number} count @param {string} noun */
export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

/** @param {number} size */
export function bytes(size) {
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), BYTE_UNITS.length - 1);
  return size === 0 ? "0" : `${coarse?.format(size / 1024 ** power)}\u00a0${BYTE_UNITS[power]}`;
}

/** @param {string} resource @param {number} [value] */
export const amount = (resource, value = 0) => (resource === "memory" ? bytes(value) : number(value));

/** @param {string} resource */
export const resourceName = (resource) => ({ cpu: "CPU", memory: "Memory", gpu: "GPU" })[resource] ?? resource;

/** @param {Api["Resources"]} resources */
export function amounts(resources) {
  const one = (/** @type {[string, number]} */ [name, value]) =>
    name === "memory" ? bytes(value) : `${number(value)}\u00a0${resourceName(name)}`;
  return (
    Object.entries(resources)
      .filter(([, value]) => value > 0)
      .map(one)
      .join(", ") || "nothing"
  );
}

/** Formats a duration in its two largest units. @param {number} ms */
export function span(ms) {
  let left = Math.max(Math.round(ms / 1000), 0);
  const parts = TIME_UNITS.map(([unit, length]) => {
    const count = Math.floor(left / length);
    left -= count * length;
    return count > 0 ? `${count}${unit}` : "";
  });
  const first = parts.findIndex(Boolean);
  return first < 0
    ? "<1s"
    : parts
        .slice(first, first + 2)
        .join("\u00a0")
        .trim();
}

/** @param {string} time */
export const msSince = (time) => Date.now() - Date.parse(time);

/** Capitalises the text, unless it starts with a queue. @param {string} text */
export const sentence = (text) => (/^root\b/.test(text) ? text : text.charAt(0).toUpperCase() + text.slice(1));
