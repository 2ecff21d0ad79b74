import { search } from "../api.js";
import { choice, date, dateFields, field, filters, nothing, percent, table } from "../components.js";
import { element, h } from "../dom.js";
import { sentence } from "../format.js";

const MOST_ROWS = 100;
const FILTERS = ["since", "until", "user", "queue", "pool", "label"];
const { format: figure } = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });

/** @param {Route} route @returns {Promise<View>} */
export async function usage({ query }) {
  const [by, key] = [query.get("by") ?? "user", query.get("key")];
  const filter = Object.fromEntries(FILTERS.map((name) => [name, query.get(name)]));
  /** @type {Api["UsageReport"]} */
  const empty = { since: "", until: "", rows: [] };
  const isKeyMissing = by === "label" && !key;
  const report = isKeyMissing
    ? { ...empty, queryError: "type the key of the label to sum by" }
    : await search("/usage", { ...filter, by: by === "label" ? `label:${key}` : by }, empty);
  const rows = report.rows.sort((a, b) => b.cpu_hours - a.cpu_hours);
  const total = rows.reduce((sum, row) => sum + row.cpu_hours, 0);
  const content = [
    h("h1", "Usage"),
    filters(
      choice("By", "by", by, ["user", "queue", "pool", "label"]),
      by === "label" && field("Key", "key", query, "project"),
      dateFields(query, "7d"),
      field("User", "user", query),
      field("Queue", "queue", query),
      field("Pool", "pool", query),
      field("Label", "label", query, "key=value"),
    ),
    table(
      rows.slice(0, MOST_ROWS),
      {
        [sentence(by)]: ({ user, queue, pool, labels }) =>
          user ?? queue ?? pool ?? Object.values(labels ?? {})[0] ?? h("span.faint", "none"),
        "Part of all CPU used.wide": (row) =>
          element(
            "svg.bar",
            { "aria-hidden": "true" },
            element("rect.used", { width: percent(row.cpu_hours, total), height: "100%" }),
          ),
        "CPU hours.number": (row) => figure(row.cpu_hours),
        "GiB hours.number": (row) => figure(row.memory_gib_hours),
        "GPU hours.number": (row) => figure(row.gpu_hours),
        "Cost.number": (row) => figure(row.cost),
      },
      nothing(sentence(report.queryError ?? "nothing has run in that time"), "."),
    ),
    !report.queryError && h("p.faint", "From ", date(report.since), " to ", date(report.until), "."),
    rows.length > MOST_ROWS &&
      h(
        "p.faint",
        `These are the first ${MOST_ROWS} of ${rows.length}. `,
        h("code", "allot usage"),
        " lists them all.",
      ),
  ];
  return { title: "Usage", content };
}
