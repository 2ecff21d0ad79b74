import { search } from "../api.js";
import { date, dateFields, field, filters, jobLink, nothing, pages, table } from "../components.js";
import { h } from "../dom.js";
import { sentence } from "../format.js";

/** The oldest entry is first, so without a start the page would show only the cluster's first days. */
const DEFAULT_SINCE = "1d";

/** @param {Route} route @returns {Promise<View>} */
export async function audit({ query }) {
  const filter = Object.fromEntries(["since", "until", "user", "from"].map((name) => [name, query.get(name)]));
  if (!filter.until) filter.since ??= DEFAULT_SINCE;
  /** @type {Api["PageOfAuditEntry"]} */
  const empty = { items: [], next: null };
  const { items, next, queryError } = await search("/audit", { ...filter, limit: 200 }, empty);
  const noMatch = next === null ? "no entry matches" : "no entry matches so far, and the next page searches further";
  const content = [
    h("h1", "Audit"),
    filters(dateFields(query, DEFAULT_SINCE), field("User", "user", query)),
    table(
      items,
      {
        Time: ({ at }) => date(at),
        User: ({ user }) => user,
        Action: ({ action }) => action,
        Job: ({ job }) => job !== null && jobLink(job),
        "Details.text": ({ details }) =>
          Object.entries(details)
            .map(([name, value]) => `${name}=${value}`)
            .join(", "),
      },
      nothing(sentence(queryError ?? noMatch), "."),
    ),
    pages(query, next),
  ];
  return { title: "Audit", content };
}
