// Keeps one slow request from delaying a whole page.

import { redraw } from "./dom.js";

const WAIT_MS = 250;

/**
 * Makes a function that has one request in flight at a time, waits a moment for it, and returns the latest result
 * for its key. If the first result comes too late, the page is drawn again when it arrives.
 * @template T
 * @returns {(key: string, load: () => Promise<T>) => Promise<T | null>}
 */
export function latestResult() {
  /** @type {{ key?: string, result?: T, loading?: Promise<void> }} */
  let current = {};
  return async (key, load) => {
    if (current.key !== key) current = { key };
    const own = current;
    let isLate = false;
    const store = (/** @type {T} */ result) => {
      const isFirst = own.result === undefined;
      own.result = result;
      if (isLate && isFirst) redraw();
    };
    own.loading ??= load()
      .then(store)
      .finally(() => delete own.loading);
    await Promise.race([own.loading, new Promise((resolve) => setTimeout(resolve, WAIT_MS))]);
    isLate = true;
    return own.result ?? null;
  };
}
