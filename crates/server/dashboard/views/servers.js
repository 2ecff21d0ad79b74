import { get } from "../api.js";
import { badge, table } from "../components.js";
import { h } from "../dom.js";
import { number } from "../format.js";

/** @returns {Promise<View>} */
export async function servers() {
  /** @type {Api["ClusterView"]} */
  const cluster = await get("/cluster", {}, { mostlyWaits: true });
  const newest = Math.max(...cluster.servers.map(({ applied }) => applied ?? 0));
  const content = [
    h("h1", "Servers"),
    h("p.faint", `Cluster ${cluster.id}, at version ${cluster.version}.`),
    h(
      "p.alarm",
      !cluster.leader &&
        "No server leads. Running tasks go on, but nothing starts or changes until a majority is back.",
    ),
    table(cluster.servers, {
      Server: ({ name }) => name,
      Role: ({ role }) => badge(role),
      "Entries behind.number": ({ applied }) => applied !== null && number(newest - applied),
      "Applied.number": ({ applied }) => applied !== null && number(applied),
      Release: ({ release }) => release,
      Address: ({ address }) => address,
      "For peers": ({ peer_address }) => peer_address,
    }),
  ];
  return { title: "Servers", content };
}
