// Building the page. Strings only ever become text nodes and attribute values, never markup.

export const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}

export function el(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Makes `parent` show `children`, in the nodes that it has, so that focus and selections last. */
export function show(parent, ...children) {
  const wanted = children.flat().filter(Boolean);
  const present = [...parent.childNodes];
  wanted.forEach((child, index) => update(parent, present[index], child));
  present.slice(wanted.length).forEach((node) => node.remove());
}

function update(parent, node, wanted) {
  if (!node) return parent.append(wanted);
  if (node.nodeName !== wanted.nodeName) return node.replaceWith(wanted);
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== wanted.data) node.data = wanted.data;
    return;
  }
  for (const name of new Set([...node.getAttributeNames(), ...wanted.getAttributeNames()])) {
    const value = wanted.getAttribute(name);
    if (value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    // The content security policy forbids the attribute, and allows the property.
    else if (name === "style") node.style.cssText = value;
    else node.setAttribute(name, value);
  }
  show(node, [...wanted.childNodes]);
}

/** Sets a node's text. Setting the same again would have a screen reader repeat it. */
export function say(node, words) {
  show(node, document.createTextNode(words));
}

/** A table, or `whenEmpty`. A column is its title, a function that gives its cell, and its class. */
export function table(columns, rows, whenEmpty) {
  if (!rows.length) return el("p", { class: "empty" }, whenEmpty);
  const head = columns.map(([title, , style]) => el("th", { scope: "col", class: style }, title));
  const cells = (row) => columns.map(([, cell, style]) => el("td", { class: style }, cell(row)));
  const body = rows.map((row) => el("tr", {}, cells(row)));
  return el("table", {}, el("thead", {}, el("tr", {}, head)), el("tbody", {}, body));
}

/** Text that a user chose: a key, a host, a label or a tenant. */
export const text = (words) => (words == null ? null : el("span", { class: "text" }, words));

export const badge = (words, tone = "") => el("span", { class: `badge ${tone}` }, words);

/** A bar that is `part` of `whole` long. The figures stand beside it. */
export function bar(part, whole, tone) {
  const filled = el("span", {});
  filled.style.width = `${part >= whole && part > 0 ? 100 : (100 * part) / (whole || 1)}%`;
  return el("span", { class: `bar ${tone}`, "aria-hidden": true }, filled);
}
