// The list of what a search found. It is one stop for Tab, and the arrow keys move within it.

// Laying out more would slow each key down, and a longer query finds the rest.
const MOST_LISTED_NODES = 300;

function partitionRow({ id, backend, ops, node, seconds, helper }, matched) {
  const name = (helper ? node : (matched ?? node)) ?? "";
  return html(
    "li",
    { class: backend },
    html("span", { class: "number" }, String(id)),
    dot(backend),
    html("span", {}, chain(ops, 23)),
    html("span", { class: "name" }, (helper ? "for " : "") + shortName(name, profiled ? 20 : 28)),
    seconds === undefined ? [] : html("span", { class: "time" }, formatSeconds(seconds)),
  );
}

function nodeRow({ name, fate }) {
  return html(
    "li",
    { class: "node" },
    html("span", { class: "number" }),
    dot("node"),
    html("span", {}, FATES[fate].label),
    html("span", { class: "name" }, shortName(name, 36)),
  );
}

function tensorRow({ name }) {
  const cells = [html("span", { class: "number" }), dot("node"), html("span", {}, "tensor")];
  return html("li", { class: "node" }, cells, html("span", { class: "name" }, shortName(name, 36)));
}

function rowOf({ partition, matched, node, tensor }) {
  if (partition !== undefined) return partitionRow(partitions[partition], matched);
  return node === undefined ? tensorRow(tensors[tensor]) : nodeRow(nodes[node]);
}

function makeList(onSelect) {
  const list = byId("list");
  let subjects = [];
  let position = -1;
  const moveTo = (at) => onSelect(subjects[at]);
  const keys = stepping("ArrowUp", "ArrowDown", () => position, () => subjects.length - 1, moveTo);
  onKeys(list, keys);

  return {
    keys,
    // Goes round at either end.
    cycle: (step) => subjects.length && onSelect(subjects.at((Math.max(position, 0) + step) % subjects.length)),
    fill(found) {
      let nodeCount = 0;
      subjects = found.filter((subject) => "partition" in subject || nodeCount++ < MOST_LISTED_NODES);
      position = -1;
      list.replaceChildren();
      subjects.forEach((subject, at) => {
        const row = rowOf(subject);
        row.onclick = () => moveTo(at);
        list.append(filled(row, { id: `row-${at}`, role: "option" }, []));
      });
      list.scrollTop = 0;
    },
    mark({ partition, memory, node, tensor }) {
      list.children[position]?.removeAttribute("aria-selected");
      position = subjects.findIndex((each) => each.partition === (partition ?? memory) && each.node === node && each.tensor === tensor);
      const row = list.children[position];
      list.setAttribute("aria-activedescendant", row?.id ?? "");
      row?.setAttribute("aria-selected", "true");
      row?.scrollIntoView({ block: "nearest" });
    },
  };
}
