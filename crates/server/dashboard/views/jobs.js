import { search } from "../api.js";
import {
  ago,
  badge,
  choice,
  dateFields,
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

/** How long the job or task has run. @param {Pick<Api["JobView"], "started_at" | "finished_at">} job */
export const runTime = ({ started_at, finished_at }) =>
  started_at && span((finished_at ? Date.parse(finished_at) : Date.now()) - Date.parse(started_at));

/** @param {Route} route @returns {Promise<View>} */
export async function jobs({ query }) {
  const isHistory = query.get("among") === "history";
  const keys = ["search", "state", "queue", "user", "label", "from", ...(isHistory ? ["since", "until"] : [])];
  const filter = Object.fromEntries(keys.map((key) => [key, query.get(key)]));
  const path = isHistory ? "/history" : "/jobs";
  /** @type {Api["PageOfJobView"]} */
  const empty = { items: [], next: null };
  const { items, next, queryError } = await search(path, { ...filter, limit: 50 }, empty);
  const noMatch = next === null ? "No job matches" : "No job matches so far, and the next page searches further";
  const content = [
    h("h1", "Jobs"),
    filters(
      choice("Show", "among", query.get("among"), ["", "history"], (value) => value || "live and recent"),
      field("Search", "search", query, "name, key or id"),
      choice("State", "state", query.get("state"), ["", ...[...STATES].reverse()]),
      field("Queue", "queue", query),
      field("User", "user", query),
      field("Label", "label", query, "key=value"),
      isHistory && dateFields(query),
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
        ? nothing(queryError ? sentence(queryError) : noMatch, ". ", link("/jobs", "Show all"))
        : nothing("No jobs here. Try ", h("code", "allot run -- echo hello"), "."),
    ),
    pages(query, next),
  ];
  return { title: "Jobs", content };
}
