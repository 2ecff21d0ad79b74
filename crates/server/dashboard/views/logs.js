// Follows one attempt's output.

import { ApiError, get } from "../api.js";
import { field, filters, nothing } from "../components.js";
import { element, h } from "../dom.js";
import { sentence } from "../format.js";
import { latestResult } from "../latest.js";

const TAIL_BYTES = 128 << 10;
const KEPT_CHARACTERS = 512 << 10;
const STREAMS = /** @type {const} */ (["stdout", "stderr"]);
// biome-ignore lint/suspicious/noControlCharactersInRegex: a terminal's colours and cursor moves
const ESCAPES = /\x1b\[[0-9;?]*[a-zA-Z]/g;

/** @param {string} name @param {number} attempt */
const begin = (name, attempt = 0) => ({
  name,
  attempt,
  stdout: 0,
  stderr: 0,
  isOver: false,
  job: "",
  note: "",
  pieces: /** @type {{ kind: string, text: string }[]} */ ([]),
});

let reading = begin("");

/** @param {Api["Log"]} log */
function append(log) {
  for (const kind of STREAMS) {
    const { offset, text, next } = log[kind];
    // This is a late answer to an earlier refresh.
    if (offset < reading[kind]) continue;
    if (offset > reading[kind])
      reading.pieces.push({ kind: "faint", text: `[${offset - reading[kind]} bytes of ${kind} are left out]\n` });
    if (text) reading.pieces.push({ kind, text: text.replace(ESCAPES, "") });
    reading[kind] = next;
  }
  while (reading.pieces.reduce((sum, { text }) => sum + text.length, 0) > KEPT_CHARACTERS) reading.pieces.shift();
  reading.isOver = log.last && log.status === "ended" && STREAMS.every((kind) => log[kind].next >= log[kind].written);
  const notes = {
    pending: "It has not started.",
    never: "It never ran.",
    running: "Following.",
    ended: "It has ended.",
    unreachable: "",
    gone: "",
  };
  reading.note = log.cause ? `${sentence(log.cause)}.` : notes[log.status];
}

/**
 * Reads any new output. Returns why it is unavailable, or "".
 * @param {number} job @param {string} name @param {Record<string, string | null | undefined>} which
 */
async function read(job, name, which) {
  try {
    while (!reading.isOver) {
      const { stdout, stderr } = reading;
      /** @type {Api["Log"]} */
      const log = await get(`/jobs/${job}/logs`, { ...which, stdout, stderr, tail: TAIL_BYTES }, { mostlyWaits: true });
      if (reading.name !== name) break;
      const isAnother = log.attempt !== reading.attempt;
      if (isAnother) reading = begin(name, log.attempt);
      if (isAnother && stdout + stderr > 0) continue;
      append(log);
      break;
    }
    return "";
  } catch (error) {
    if (!(error instanceof ApiError) || [401, 503].includes(error.status)) throw error;
    return `${sentence(error.message)}.`;
  }
}

/** A read from a silent node takes long to time out. @type {ReturnType<typeof latestResult<string>>} */
const latestRead = latestResult();

/** @param {Api["JobView"]} job @param {string} task as `GROUP.INDEX`, or an index @param {URLSearchParams} query */
export async function logs(job, task, query) {
  const [, group, index = task] = /^(.+)\.(\d+)$/.exec(task) ?? [];
  const attempt = query.get("attempt");
  const name = `${job.id} ${task} ${attempt}`;
  if (reading.name !== name) reading = begin(name);
  // A task that has ended may be retried.
  if (reading.job !== JSON.stringify(job)) Object.assign(reading, { isOver: false, job: JSON.stringify(job) });
  const form = filters(
    field("Task", "task", new URLSearchParams({ task })),
    field("Attempt", "attempt", query, "latest"),
  );
  const failure = await latestRead(name, () => read(job.id, name, { group, index, attempt }));
  if (reading.name !== name) return form;
  if (failure !== "") return [form, nothing(failure ?? "Asking its node.")];
  const text = reading.pieces.map(({ kind, text }) => h(`span.${kind}`, text));
  const pane = element(
    "div.log",
    { tabindex: 0, role: "log", "aria-label": `Output of task ${task}` },
    h("pre", text.length > 0 ? text : h("span.faint", "No output.")),
  );
  return [form, pane, h("p.faint", reading.attempt > 0 && `Attempt ${reading.attempt}. `, reading.note)];
}
