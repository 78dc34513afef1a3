// Makes elements and formats numbers. A string always becomes a text node, never markup.

const byId = (id) => document.getElementById(id);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children.flat(Infinity)) element.append(child);
  return element;
}

function html(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS(byId("graph").namespaceURI, tag), attributes, children);
}

function onKeys(element, actions) {
  element.addEventListener("keydown", (event) => {
    if (!Object.hasOwn(actions, event.key) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    actions[event.key](event);
  });
}

// The keys that walk through the positions from 0 to `last()`.
function stepping(back, forth, current, last, moveTo) {
  const by = (distance) => () => last() >= 0 && moveTo(Math.min(Math.max(current() + distance, 0), last()));
  return { [back]: by(-1), [forth]: by(1), PageUp: by(-10), PageDown: by(10), Home: by(-Infinity), End: by(Infinity) };
}

const dot = (kind) => html("span", { class: `dot ${kind}` });
const faint = (text) => html("span", { class: "faint" }, text);
const fact = (name, ...content) => [html("dt", {}, name), html("dd", {}, ...content)];

function inUnits(amount, units) {
  let step = 0;
  for (; amount >= 999.5 && step < units.length - 1; step++) amount /= 1000;
  return `${Number(amount.toPrecision(3))} ${units[step]}`;
}

const formatBytes = (count) => inUnits(count, ["B", "kB", "MB", "GB", "TB"]);
const formatSeconds = (seconds) => inUnits(seconds * 1e6, ["\u00b5s", "ms", "s"]);
const formatFlops = (count) => inUnits(count, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"]);
const formatCount = (count) => count.toLocaleString("en");
const formatShare = (part, whole) => `${(whole ? (100 * part) / whole : 0).toFixed(1)}%`;
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);

// The end of a node's name and, of a path such as /encoder/layer.3/attention/MatMul, its layer.
function shortName(name, most) {
  const letters = [...name];
  if (letters.length <= most) return name;
  const layer = name.split("/").slice(0, -2).findLast((part) => /^[\w.]{1,14}\d$/.test(part)) ?? "";
  const ending = letters.slice(Math.min(layer.length + 1 - most, -4)).join("");
  return `${layer}\u2026${ending.replace(/^[^/]*(?=\/.)/, "")}`;
}

// As many of a partition's ops as fit in `most` characters.
function chain(ops, most) {
  for (let count = ops.length; ; count--) {
    const text = [...ops.slice(0, count), ...(count < ops.length ? ["\u2026"] : [])].join(" + ");
    if (text.length <= most || count === 1) return text;
  }
}
