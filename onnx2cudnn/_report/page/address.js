// Keeps the subject and the search in the page's address, so that Back, reloading and sharing work.

// Each kind of subject, and the list that its number counts in.
const NUMBERED = { partition: partitions, memory: partitions, node: nodes, tensor: tensors };

function addressOf(subject, query) {
  const fields = Object.entries({ ...subject, query }).filter(([, value]) => value || value === 0);
  return `#${new URLSearchParams(fields)}`;
}

// An address that names nothing in this report has no subject.
function readAddress() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const kind = Object.keys(NUMBERED).find((name) => /^\d+$/.test(fields.get(name)) && +fields.get(name) < NUMBERED[name].length);
  const matched = nodes.find(({ name }) => name === fields.get("matched"))?.name;
  return { subject: kind && { [kind]: +fields.get(kind), matched }, query: fields.get("query") ?? "" };
}

// A run of keys, as in typing or stepping through a list, takes one place in the history.
let lastKeysOn = null;
let keysOn = null;
addEventListener("keydown", ({ target, key }) => (keysOn = key === "Escape" || target.matches("button") ? null : target), true);
addEventListener("pointerdown", () => (keysOn = null), true);

function writeAddress(subject, query) {
  const address = addressOf(subject, query);
  if (address === (location.hash || "#")) return;
  history[keysOn && keysOn === lastKeysOn ? "replaceState" : "pushState"](null, "", address);
  lastKeysOn = keysOn;
}
