// The buttons and forms with which a user changes a job.

import { address, change } from "../api.js";
import { element, h, redraw } from "../dom.js";
import { plural, sentence } from "../format.js";

/** Why the user's last action failed or, if the page would not show it, what it did. */
let last = { job: 0, failure: "", report: "" };

/** @param {number} job @param {Promise<unknown>} work gives a string if there is something to report */
export async function runAction(job, work) {
  last = await work.then(
    (result) => ({ job, failure: "", report: typeof result === "string" ? result : "" }),
    (/** @type {Error} */ error) => ({ job, failure: `${sentence(error.message)}.`, report: "" }),
  );
  redraw();
}

/** @param {Api["JobView"]} job */
export const outcome = ({ id }) => element("p.alarm", { role: "alert" }, last.job === id && last.failure);

/** @param {Event} event @param {string} name */
function submitted(event, name) {
  event.preventDefault();
  return String(new FormData(/** @type {HTMLFormElement} */ (event.currentTarget)).get(name)).trim();
}

/**
 * A button that asks before it acts.
 * @param {number} job
 * @param {"cancel" | "requeue"} action
 * @param {{ button: string, question: string }} texts
 */
function confirmedButton(job, action, { button, question }) {
  const dialog = () => /** @type {HTMLDialogElement | null} */ (document.getElementById(`confirm-${action}`));
  const confirm = () => {
    dialog()?.close();
    return runAction(job, change(`/jobs/${job}/${action}`));
  };
  return [
    element("button.danger", { onclick: () => dialog()?.showModal() }, button),
    element(
      "dialog",
      { id: `confirm-${action}`, "aria-label": `${sentence(action)} the job` },
      h("p", question),
      h(
        "div.beside",
        element("button", { onclick: () => dialog()?.close() }, "Keep it"),
        element("button.danger", { onclick: confirm }, `Yes, ${action}`),
      ),
    ),
  ];
}

/** @param {Api["JobView"]} job */
export const cancelButton = ({ id }) =>
  confirmedButton(id, "cancel", {
    button: "Cancel job",
    question: `Cancel job ${id}? Its running tasks are stopped, and the rest never start.`,
  });

/** @param {Api["JobView"]} job */
export const retryButton = ({ id }) =>
  element("button", { onclick: () => runAction(id, change(`/jobs/${id}/retry`)) }, "Retry failures");

/** @param {number} job */
function signalForm(job) {
  /** @param {string} signal */
  const send = async (signal) => {
    /** @type {Api["Signalled"]} */
    const { tasks } = await (await change(address(`/jobs/${job}/signal`, { signal }))).json();
    return `Sent ${signal} to ${plural(tasks, "task")}.`;
  };
  const onsubmit = (/** @type {Event} */ event) => runAction(job, send(submitted(event, "signal")));
  const input = element("input", { name: "signal", placeholder: "USR1", required: true });
  return element("form.filters", { onsubmit }, h("label", "Signal running tasks", input), h("button", "Send"));
}

/** @param {Api["JobView"]} job @param {boolean} maySignal */
export const runningTaskActions = ({ id }, maySignal) =>
  h(
    "div.filters",
    maySignal && signalForm(id),
    confirmedButton(id, "requeue", {
      button: "Requeue",
      question: `Requeue job ${id}? Its running tasks are stopped, and wait to run again.`,
    }),
    element("span.faint", { role: "status" }, last.job === id && last.report),
  );

/** @param {Api["JobView"]} job */
export function keepForm({ id }) {
  const onsubmit = (/** @type {Event} */ event) =>
    runAction(id, change(address(`/jobs/${id}/update`, { keep: submitted(event, "keep") })));
  const input = element("input", { name: "keep", placeholder: "365d", required: true });
  return element("form.filters", { onsubmit }, h("label", "Keep results for", input), h("button", "Change"));
}
