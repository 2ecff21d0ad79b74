import { signIn } from "../api.js";
import { element, h, redraw } from "../dom.js";
import { sentence } from "../format.js";

let explanation = "";

/** Says why the form is shown. @param {string} message */
export function explainSignIn(message) {
  explanation = message;
}

/** @param {Event} event */
async function submit(event) {
  event.preventDefault();
  const token = String(new FormData(/** @type {HTMLFormElement} */ (event.currentTarget)).get("token")).trim();
  if (!/^\w+$/.test(token)) explainSignIn("That is not a token. One starts with allot_ and has no spaces.");
  else
    await signIn(token).then(
      () => explainSignIn(""),
      (/** @type {Error} */ error) => explainSignIn(`${sentence(error.message)}.`),
    );
  redraw();
}

/** @returns {View} */
export function signInForm() {
  const form = element(
    "form.sign-in",
    { onsubmit: submit },
    h("h1", "Sign in"),
    h("p", "Run ", h("code", "allot ui"), " and open the link that it prints, or paste your token."),
    h("label", "Token", element("input", { name: "token", type: "password", autocomplete: "off", required: true })),
    element("p.alarm", { role: "alert" }, explanation),
    h("button.primary", "Sign in"),
  );
  return { title: "Sign in", content: form };
}
