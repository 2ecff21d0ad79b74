// Signs in at the cluster's OpenID provider, by redirect. The tab holds the secrets in between, so any server can
// finish what another began.

import { ApiError, storeSession } from "./api.js";

const PENDING_KEY = "allot.pending-sign-in";
const CALLBACK_PATH = "/sign-in";
const redirectUri = location.origin + CALLBACK_PATH;

export const hasProvider = document.querySelector("meta[name=provider]")?.getAttribute("content") === "true";

/** @param {string} path @param {Record<string, string>} body */
async function post(path, body) {
  const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(path, request).catch(() => null);
  const reply = await response?.json().catch(() => undefined);
  if (response?.ok && reply) return reply;
  throw new ApiError(response?.status ?? 503, reply?.message ?? "No server answers");
}

export async function leaveForProvider() {
  const { url, state, verifier } = await post("/sign-in/begin", { redirect_uri: redirectUri });
  const page = location.pathname + location.search;
  sessionStorage.setItem(PENDING_KEY, JSON.stringify({ state, verifier, page }));
  location.assign(url);
}

/** If the provider has just sent the browser back, starts the session and restores the page that it left. */
export async function returnFromProvider() {
  if (location.pathname !== CALLBACK_PATH) return;
  const query = new URLSearchParams(location.search);
  /** @type {{ state: string, verifier: string, page: string } | null} */
  const pending = JSON.parse(sessionStorage.getItem(PENDING_KEY) ?? "null");
  sessionStorage.removeItem(PENDING_KEY);
  history.replaceState(null, "", location.origin + (pending?.page ?? "/"));
  // Otherwise another site could sign this browser in as a user of its choice.
  if (!pending || pending.state !== query.get("state")) throw new Error("This tab did not begin that sign-in");
  const code = query.get("code");
  if (!code) throw new Error(`The provider answered ${query.get("error") ?? "with no code"}`);
  storeSession(await post("/sign-in/finish", { redirect_uri: redirectUri, code, verifier: pending.verifier }));
}
