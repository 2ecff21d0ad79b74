// Shows the view for the current URL, and refreshes it periodically.

import { ApiError, call, forgetSession, session, signIn, takeWorkMs } from "./api.js";
import { link, nothing } from "./components.js";
import { element, go, h, redraw, show } from "./dom.js";
import { sentence } from "./format.js";
import { returnFromProvider } from "./provider.js";
import { audit } from "./views/audit.js";
import { cache } from "./views/cache.js";
import { job } from "./views/job.js";
import { jobs } from "./views/jobs.js";
import { nodes } from "./views/nodes.js";
import { preemptions } from "./views/preemptions.js";
import { queues } from "./views/queues.js";
import { quota } from "./views/quota.js";
import { servers } from "./views/servers.js";
import { explainFailure, explainSignIn, signInForm } from "./views/sign-in.js";
import { usage } from "./views/usage.js";

/** @type {Record<string, (route: Route) => Promise<View>>} */
const VIEWS = {
  queues,
  jobs: (route) => (route.subject ? job : jobs)(route),
  preemptions,
  nodes,
  cache,
  usage,
  quota,
  audit,
  servers,
};
/** The pause between refreshes is this many times the servers' work, so that a busy cluster is asked less often. */
const PAUSE_FACTOR = 300;
const SHORTEST_PAUSE_MS = 1000;
const LONGEST_PAUSE_MS = 15_000;

const byId = (/** @type {string} */ id) => /** @type {HTMLElement} */ (document.getElementById(id));
let refreshes = 0;
let timer = 0;
let shownPath = "";

async function signOut() {
  await call("DELETE", "/session").catch(() => null);
  forgetSession();
  explainSignIn("");
  redraw();
}

/** @param {string} current */
function header(current) {
  const user = session()?.identity.user;
  const tab = (/** @type {string} */ name) =>
    element("a", { href: `/${name}`, "aria-current": name === current && "page" }, sentence(name));
  return [
    element("a.brand", { href: "/" }, element("img", { src: "/static/icon.svg", alt: "" }), "Allot"),
    user && [
      h("nav", Object.keys(VIEWS).map(tab)),
      h("span.who", user, element("button", { onclick: signOut }, "Sign out")),
    ],
  ];
}

/** @param {View} view */
function showView({ title, content }) {
  document.title = `${title} · Allot`;
  const isNew = shownPath !== location.pathname;
  if (isNew) byId("view").replaceChildren();
  show(byId("view"), content);
  if (isNew && shownPath) {
    scrollTo(0, 0);
    byId("view").focus({ preventScroll: true });
  }
  shownPath = location.pathname;
}

/** @param {string} name @param {string} subject @returns {Promise<View>} */
async function load(name, subject) {
  try {
    const view = session() && VIEWS[name];
    return view
      ? await view({ subject: decodeURIComponent(subject), query: new URLSearchParams(location.search) })
      : signInForm();
  } catch (error) {
    if (!(error instanceof ApiError || error instanceof URIError) || ("status" in error && error.status === 503))
      throw error;
    if ("status" in error && error.status === 401) {
      forgetSession();
      explainSignIn("Your session has ended.");
      return signInForm();
    }
    return {
      title: "Not shown",
      content: [
        h("h1", "This cannot be shown"),
        nothing(sentence(error.message), ". ", link(`/${name}`, `Back to ${name}`)),
      ],
    };
  }
}

async function refresh() {
  const thisRefresh = ++refreshes;
  clearTimeout(timer);
  const [, first, subject = ""] = location.pathname.split("/");
  const name = first || "queues";
  show(byId("top"), header(name));
  try {
    const view = await load(name, subject);
    if (thisRefresh !== refreshes) return;
    show(byId("top"), header(name));
    show(byId("trouble"), null);
    showView(view);
  } catch (error) {
    if (!(error instanceof ApiError)) throw error;
    if (thisRefresh !== refreshes) return;
    if (shownPath !== location.pathname)
      showView({ title: sentence(name), content: nothing("Waiting for the cluster.") });
    show(byId("trouble"), [
      sentence(error.message),
      ". What is shown may be out of date; trying again. ",
      link("/servers", "Servers"),
    ]);
  } finally {
    const pause = Math.min(Math.max(takeWorkMs() * PAUSE_FACTOR, SHORTEST_PAUSE_MS), LONGEST_PAUSE_MS);
    if (thisRefresh === refreshes && !document.hidden) timer = setTimeout(refresh, pause);
  }
}

/** @param {MouseEvent} event */
function followLink(event) {
  const href = event.target instanceof Element ? event.target.closest("a")?.getAttribute("href") : null;
  if (href?.startsWith("/") && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    go(href);
  }
}

/** A link's code comes after `#`, which browsers send to no server or proxy. */
async function signInFromLink() {
  const code = /^#sign-in=(\w+)$/.exec(location.hash)?.[1];
  if (code) {
    const failure = await signIn(code).catch((/** @type {ApiError} */ error) => error);
    if (failure?.status === 503) {
      explainSignIn(`${sentence(failure.message)}. Trying the link again.`);
      setTimeout(signInFromLink, SHORTEST_PAUSE_MS);
    } else {
      history.replaceState(null, "", location.pathname + location.search);
      explainSignIn(failure ? "That link has been used, or has expired. `allot ui` prints another." : "");
    }
  }
  await refresh();
}

await returnFromProvider().catch(explainFailure);
addEventListener("click", followLink);
for (const event of ["popstate", "hashchange"]) addEventListener(event, signInFromLink);
for (const event of ["redraw", "visibilitychange", "storage"]) addEventListener(event, refresh);
await signInFromLink();
