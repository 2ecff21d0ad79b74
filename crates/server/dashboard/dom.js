// Builds elements, and patches the page to match them. Text is never parsed as HTML.

const SVG_TAGS = new Set(["svg", "rect", "path", "line", "title"]);
const HANDLERS = /** @type {const} */ (["onclick", "onsubmit", "onchange"]);

/**
 * @param {string} name a tag, then any classes, as in `td.number`
 * @param {Record<string, string | number | boolean | null | undefined | ((event: Event) => unknown)>} attributes
 * @param {Child[]} children
 * @returns {Element}
 */
export function element(name, attributes, ...children) {
  const [tag = "div", ...classes] = name.split(".");
  const created = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length > 0) created.setAttribute("class", classes.join(" "));
  for (const [key, value] of Object.entries(attributes)) {
    if (typeof value === "function") Object.assign(created, { [key]: value });
    else if (value !== false && value !== null && value !== undefined)
      created.setAttribute(key, value === true ? "" : String(value));
  }
  append(created, children);
  return created;
}

/** An element with no attributes. @param {string} name @param {Child[]} children */
export const h = (name, ...children) => element(name, {}, children);

/** @param {Element} parent @param {Child} child */
function append(parent, child) {
  if (Array.isArray(child)) for (const inner of child) append(parent, inner);
  else if (child instanceof Node) parent.append(child);
  else if (child !== false && child !== null && child !== undefined) parent.append(String(child));
}

/**
 * Changes only what differs, so that focus, selections, scrolling and what is being typed survive a refresh.
 * @param {Element} parent
 * @param {Child} content
 */
export function show(parent, content) {
  patch(parent, h("div", content));
}

/** @param {Element} old @param {Element} fresh */
function patch(old, fresh) {
  const [existing, wanted] = [[...old.childNodes], [...fresh.childNodes]];
  for (const spare of existing.slice(wanted.length)) spare.remove();
  for (const [at, node] of wanted.entries()) {
    const current = existing[at];
    if (!current) old.append(node);
    else if (current.nodeName !== node.nodeName) current.replaceWith(node);
    else if (current instanceof Element && node instanceof Element) patchElement(current, node);
    else if (current.nodeValue !== node.nodeValue) current.nodeValue = node.nodeValue;
  }
}

/** @param {Element} old @param {Element} fresh */
function patchElement(old, fresh) {
  const isNewValue = old.getAttribute("value") !== fresh.getAttribute("value");
  const chosen = fresh instanceof HTMLSelectElement ? fresh.value : "";
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  for (const handler of HANDLERS) {
    if (fresh instanceof HTMLElement && old instanceof HTMLElement && old[handler] !== fresh[handler])
      Object.assign(old, { [handler]: fresh[handler] });
  }
  patch(old, fresh);
  if (old instanceof HTMLInputElement && isNewValue) old.value = old.defaultValue;
  if (old instanceof HTMLSelectElement && old.value !== chosen) old.value = chosen;
}

/** Goes to another view without loading the page again. @param {string} address */
export function go(address) {
  if (new URL(address, location.href).href !== location.href) history.pushState(null, "", address);
  redraw();
}

export function redraw() {
  dispatchEvent(new Event("redraw"));
}
