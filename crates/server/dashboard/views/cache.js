import { get } from "../api.js";
import { ago, badge, nothing, pages, table } from "../components.js";
import { element, h } from "../dom.js";
import { bytes, number, plural } from "../format.js";

/** @param {Route} route @returns {Promise<View>} */
export async function cache({ query }) {
  /** @type {Api["PageOfBlobView"]} */
  const { items, next } = await get("/cache", { from: query.get("from") });
  const size = bytes(items.reduce((sum, blob) => sum + blob.size, 0));
  const content = [
    h("h1", "Cache"),
    items.length > 0 &&
      h(
        "p.faint",
        `${plural(items.length, "blob")} of ${size} in all`,
        next !== null || query.has("from") ? " on this page." : ".",
      ),
    table(
      items,
      {
        "SHA-256": ({ sha256 }) => element("code.checksum", { title: sha256 }, sha256),
        "Name.text": ({ label }) => label,
        "Owners.text": ({ owners }) => owners.join(", "),
        "Size.number": ({ size }) => bytes(size),
        "References.number": ({ references }) => number(references),
        Kept: (blob) => [blob.pinned && badge("ready", "pinned"), " ", blob.public && badge("running", "public")],
        "Last used.number": ({ used_at }) => ago(used_at),
      },
      nothing("Nothing here is open to you. Ship a file with ", h("code", "allot run --file PATH"), "."),
    ),
    pages(query, next),
  ];
  return { title: "Cache", content };
}
