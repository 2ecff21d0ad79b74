// Calls to the HTTP API, on whichever server answers.

const SESSION_KEY = "allot.session";
const TIMEOUT_MS = 5000;

const members = document.querySelector("meta[name=servers]")?.getAttribute("content")?.split(" ") ?? [];
/** The server that last answered is first. A page that came through a load balancer calls only the balancer. */
const servers = [
  location.origin,
  ...(members.includes(location.origin) ? members : []).filter((url) => url !== location.origin),
];
let workMs = 0;

export class ApiError extends Error {
  /** @param {number} status is also 503 if no server answered @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** @returns {Api["Session"] | null} */
export function session() {
  return JSON.parse(localStorage.getItem(SESSION_KEY) ?? "null");
}

/** @param {Api["Session"]} started */
export function storeSession(started) {
  localStorage.setItem(SESSION_KEY, JSON.stringify(started));
}

export function forgetSession() {
  localStorage.removeItem(SESSION_KEY);
}

/** Exchanges a token for a session. Only the session is stored. @param {string} token */
export async function signIn(token) {
  storeSession(await (await call("POST", "/session", token)).json());
}

/** Makes a change that takes effect once, even if it has to be sent to a second server. @param {string} path */
export const change = (path) =>
  call("POST", path, undefined, { "Idempotency-Key": crypto.getRandomValues(new Uint32Array(4)).join("-") });

/** @param {string} method @param {string} path @param {string} [token] @param {Record<string, string>} [headers] */
export async function call(method, path, token = session()?.token ?? "", headers = {}) {
  let cause = "No server answers";
  for (const server of [...servers]) {
    const stop = new AbortController();
    const timer = setTimeout(() => stop.abort(), TIMEOUT_MS);
    const request = { method, headers: { ...headers, Authorization: `Bearer ${token}` }, signal: stop.signal };
    const response = await fetch(`${server}/api/v1${path}`, request).catch(() => null);
    clearTimeout(timer);
    if (response?.ok) return response;
    const failure = /** @type {Api["Failure"] | undefined} */ (await response?.json().catch(() => undefined));
    if (response && response.status < 500) throw new ApiError(response.status, failure?.message ?? response.statusText);
    cause = failure?.message ?? cause;
    if (servers[0] === server) servers.push(...servers.splice(0, 1));
  }
  throw new ApiError(503, cause);
}

/**
 * Builds a URL, and leaves out empty parameters.
 * @param {string} path
 * @param {Record<string, string | number | boolean | null | undefined>} query
 */
export function address(path, query) {
  const given = Object.entries(query).filter(([, value]) => (value ?? "") !== "");
  return given.length > 0 ? `${path}?${new URLSearchParams(given.map(([key, value]) => [key, String(value)]))}` : path;
}

/**
 * @template T
 * @param {string} path
 * @param {Parameters<typeof address>[1]} [query]
 * @param {{ mostlyWaits?: boolean }} [options] `mostlyWaits` keeps the call's time out of `takeWorkMs`
 * @returns {Promise<T>}
 */
export async function get(path, query = {}, { mostlyWaits = false } = {}) {
  const response = await call("GET", address(path, query));
  if (!mostlyWaits) workMs += Number(response.headers.get("Server-Timing")?.split("dur=")[1] ?? 0);
  return response.json().catch(() => {
    throw new ApiError(503, "The answer broke off");
  });
}

/**
 * Like `get`, for a query that the user typed. If the server refuses it, the result is `empty` with the cause.
 * @template T
 * @param {string} path
 * @param {Parameters<typeof address>[1]} query
 * @param {T} empty
 * @returns {Promise<T & { queryError?: string }>}
 */
export function search(path, query, empty) {
  return get(path, query).catch((error) => {
    if (!(error instanceof ApiError && [400, 403, 404].includes(error.status))) throw error;
    return { ...empty, queryError: error.message };
  });
}

/** Returns how long the servers have worked for this page since the last call to this function. */
export function takeWorkMs() {
  const taken = workMs;
  workMs = 0;
  return taken;
}
