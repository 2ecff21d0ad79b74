import { get } from "../api.js";
import { choice, filters, nothing, percent, table } from "../components.js";
import { element, h } from "../dom.js";
import { sentence } from "../format.js";

const MOST_ROWS = 100;
const { format: figure } = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });

/** @param {Route} route @returns {Promise<View>} */
export async function usage({ query }) {
  const [since, by] = [query.get("since") ?? "7d", query.get("by") ?? "user"];
  /** @type {Api["UsageReport"]} */
  const report = await get("/usage", { since, by });
  const rows = report.rows.sort((a, b) => b.cpu_hours - a.cpu_hours);
  const total = rows.reduce((sum, row) => sum + row.cpu_hours, 0);
  const content = [
    h("h1", "Usage"),
    filters(
      choice("Over the last", "since", since, ["1h", "1d", "7d", "30d", "365d"]),
      choice("By", "by", by, ["user", "queue", "pool"]),
    ),
    table(
      rows.slice(0, MOST_ROWS),
      {
        [sentence(by)]: ({ user, queue, pool }) => user ?? queue ?? pool,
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
      nothing("Nothing has run in that time."),
    ),
    h("p.faint", `From ${new Date(report.since).toLocaleString()} to ${new Date(report.until).toLocaleString()}.`),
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
