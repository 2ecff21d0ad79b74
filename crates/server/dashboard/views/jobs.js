import { ApiError, get } from "../api.js";
import {
  ago,
  badge,
  choice,
  field,
  filters,
  here,
  link,
  nothing,
  pages,
  progress,
  STATES,
  table,
} from "../components.js";
import { h } from "../dom.js";
import { sentence, span } from "../format.js";

/** How long the job has run. @param {Api["JobView"]} job */
export const runTime = ({ started_at, finished_at }) =>
  started_at && span((finished_at ? Date.parse(finished_at) : Date.now()) - Date.parse(started_at));

/** @param {Route} route @returns {Promise<View>} */
export async function jobs({ query }) {
  const isHistory = query.get("among") === "history";
  const keys = ["search", "state", "queue", "user", "label", "from", ...(isHistory ? ["since", "until"] : [])];
  const filter = Object.fromEntries(keys.map((key) => [key, query.get(key)]));
  const path = isHistory ? "/history" : "/jobs";
  /** @type {Api["PageOfJobView"] & { queryError?: string }} */
  const { items, next, queryError } = await get(path, { ...filter, limit: 50 }).catch((error) => {
    if (!(error instanceof ApiError && [400, 404].includes(error.status))) throw error;
    return { items: [], next: null, queryError: error.message };
  });
  const content = [
    h("h1", "Jobs"),
    filters(
      choice("Show", "among", query.get("among"), ["", "history"], (value) => value || "live and recent"),
      field("Search", "search", query, "name, key or id"),
      choice("State", "state", query.get("state"), ["", ...[...STATES].reverse()]),
      field("Queue", "queue", query),
      field("User", "user", query),
      field("Label", "label", query, "key=value"),
      isHistory && [field("Since", "since", query, "2026-12-01 or 30d"), field("Until", "until", query)],
    ),
    table(
      items,
      {
        "Id.number": ({ id }) => link(`/jobs/${id}`, id),
        "Name.text": ({ id, name, key }) => [
          link(`/jobs/${id}`, name),
          key && key !== name && h("span.faint", ` (${key})`),
        ],
        State: ({ state }) => badge(state),
        Tasks: ({ tasks }) => progress(tasks),
        Queue: ({ queue }) => link(here({ queue, from: null }), queue),
        User: ({ user }) => link(here({ user, from: null }), user),
        "Submitted.number": ({ submitted_at }) => ago(submitted_at),
        "Ran for.number": runTime,
      },
      Object.values(filter).some(Boolean)
        ? nothing(queryError ? sentence(queryError) : "No job matches", ". ", link("/jobs", "Show all"))
        : nothing("No jobs here. Try ", h("code", "allot run -- echo hello"), "."),
    ),
    pages(query, next),
  ];
  return { title: "Jobs", content };
}
