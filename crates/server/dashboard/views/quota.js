import { get } from "../api.js";
import { jobLink, nothing, section, table, usageBar } from "../components.js";
import { h } from "../dom.js";
import { bytes } from "../format.js";

/** @returns {Promise<View>} */
export async function quota() {
  /** @type {Api["StorageView"]} */
  const { capacity, used, nearly_full, users, largest } = await get("/quota");
  const content = [
    h("h1", "Quota"),
    h("p.faint", `The store has ${bytes(used)} in use, of ${bytes(capacity)}.`),
    nearly_full && h("p.alarm", "The store is nearly full, so its largest users have new work refused."),
    table(users, {
      User: ({ user }) => user,
      "Used.number": ({ used }) => bytes(used),
      Quota: ({ used, quota }) => (quota === null ? "none" : usageBar("memory", { memory: used }, { memory: quota })),
    }),
    section(
      "The largest things that you could delete",
      table(
        largest,
        {
          "Size.number": ({ size }) => bytes(size),
          What: ({ job }) => (job === null ? "a pinned file" : ["the results of ", jobLink(job)]),
          "To delete it.text": ({ job, sha256 }) =>
            h("code", job === null ? `allot cache rm ${sha256}` : `allot update ${job} --keep 0s`),
        },
        nothing("You have no results and no pinned files."),
      ),
    ),
  ];
  return { title: "Quota", content };
}
