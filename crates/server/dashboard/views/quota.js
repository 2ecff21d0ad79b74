import { get } from "../api.js";
import { jobLink, nothing, section, table, usageBar } from "../components.js";
import { h } from "../dom.js";
import { bytes } from "../format.js";

/** @param {Api["StoredItem"]} item */
function deleteCommand({ job, sha256, live }) {
  if (job === null) return `allot cache rm ${sha256}`;
  return `allot update ${job} --keep 0s${live ? ` && allot cancel ${job}` : ""}`;
}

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
          What: ({ job, live }) =>
            job === null ? "an uploaded file" : [live ? "the files and results of " : "the results of ", jobLink(job)],
          "To delete it.text": (item) => h("code", deleteCommand(item)),
        },
        nothing("You have no results and no uploaded files."),
      ),
    ),
  ];
  return { title: "Quota", content };
}
