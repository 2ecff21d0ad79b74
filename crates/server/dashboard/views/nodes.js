import { get } from "../api.js";
import { badge, choice, field, filters, here, link, nothing, pages, section, table, usageBar } from "../components.js";
import { h } from "../dom.js";
import { number } from "../format.js";

/** @param {Api["PoolView"]} pool */
function providerStatus({ provider, coming, going, max_nodes, failure }) {
  const changes = [
    provider && `${provider}, up to ${max_nodes}`,
    coming > 0 && `${coming} coming`,
    going > 0 && `${going} going`,
  ];
  return [changes.filter(Boolean).join("; "), failure && h("div.alarm", failure)];
}

/** @param {Api["NodeView"]} node */
function labelsAndTaints({ labels, taints, unenforced }) {
  const all = [
    ...Object.entries(labels).map(([key, value]) => `${key}=${value}`),
    ...taints.map((taint) => `taint ${taint}`),
  ];
  return [
    all.slice(0, 6).join(", "),
    all.length > 6 && ` and ${all.length - 6} more`,
    unenforced.length > 0 && h("div.faint", `no limits on ${unenforced.join(", ")}`),
  ];
}

/** @param {Route} route @returns {Promise<View>} */
export async function nodes({ query }) {
  const filter = Object.fromEntries(["search", "state", "pool", "from"].map((key) => [key, query.get(key)]));
  /** @type {[Api["PoolView"][], Api["PageOfNodeView"]]} */
  const [pools, { items, next }] = await Promise.all([get("/pools"), get("/nodes", { ...filter, limit: 50 })]);
  /** @param {string} resource @returns {(holder: Api["PoolView"] | Api["NodeView"]) => Child} */
  const use =
    (resource) =>
    ({ usage, capacity }) =>
      usageBar(resource, usage, capacity);
  const resources = {
    CPU: use("cpu"),
    Memory: use("memory"),
    ...(pools.some(({ capacity }) => capacity.gpu) && { GPU: use("gpu") }),
  };
  const content = [
    h("h1", "Nodes"),
    section(
      "Pools",
      table(pools, {
        Pool: ({ name, open }) => [
          link(here({ pool: name, from: null }), name),
          !open && h("span.faint", " closed to you"),
        ],
        "Nodes.number": ({ nodes }) => number(nodes),
        ...resources,
        "Cost.number": ({ cost }) => number(cost),
        "Provider.text": providerStatus,
      }),
    ),
    section(
      "Nodes",
      filters(
        field("Search", "search", query, "name or label=value"),
        choice("State", "state", query.get("state"), ["", "ready", "lost", "faulty", "draining", "drained"]),
        choice("Pool", "pool", query.get("pool"), ["", ...pools.map(({ name }) => name)]),
      ),
      table(
        items,
        {
          "Node.whole": ({ name }) => name,
          State: ({ state, fault, gpu_faults }) => [
            badge(state),
            fault && h("div.alarm", fault),
            gpu_faults.length > 0 && h("div.alarm", gpu_faults.join("; ")),
          ],
          Pool: ({ pool }) => pool,
          ...resources,
          "Tasks.number": ({ running }) => number(running),
          "Labels.text": labelsAndTaints,
        },
        Object.values(filter).some(Boolean)
          ? nothing("No node matches.")
          : nothing("No node has joined. Start one with ", h("code", "allot agent"), "."),
      ),
      pages(query, next),
    ),
  ];
  return { title: "Nodes", content };
}
