import { signIn } from "../api.js";
import { element, h, redraw } from "../dom.js";
import { sentence } from "../format.js";
import { hasProvider, leaveForProvider } from "../provider.js";

let explanation = "";

/** Says why the form is shown. @param {string} message */
export function explainSignIn(message) {
  explanation = message;
}

/** @param {Error} error */
export function explainFailure(error) {
  explainSignIn(`${sentence(error.message)}.`);
}

async function chooseProvider() {
  await leaveForProvider().catch(explainFailure);
  redraw();
}

/** @param {Event} event */
async function submit(event) {
  event.preventDefault();
  const token = String(new FormData(/** @type {HTMLFormElement} */ (event.currentTarget)).get("token")).trim();
  if (!/^\w+$/.test(token)) explainSignIn("That is not a token. One starts with allot_ and has no spaces.");
  else await signIn(token).then(() => explainSignIn(""), explainFailure);
  redraw();
}

/** @returns {View} */
export function signInForm() {
  const form = element(
    "form.sign-in",
    { onsubmit: submit },
    h("h1", "Sign in"),
    hasProvider && element("button.primary", { type: "button", onclick: chooseProvider }, "Use single sign-on"),
    h(
      "p",
      hasProvider ? "Or run " : "Run ",
      h("code", "allot ui"),
      " and open the link that it prints, or paste your token.",
    ),
    h("label", "Token", element("input", { name: "token", type: "password", autocomplete: "off", required: true })),
    element("p.alarm", { role: "alert" }, explanation),
    h(hasProvider ? "button" : "button.primary", "Sign in"),
  );
  return { title: "Sign in", content: form };
}
