// What the page says of each subject. A link shows another, through `visit`.

const FATES = {
  input: { label: "input", text: "An input of the model." },
  constant: { label: "constant", text: "A constant: it follows from weights and shapes, and launches nothing." },
  view: { label: "view", text: "A view: its readers take its input where that lies, and it launches nothing." },
  computed: { label: "merged", text: "No launch of its own: it was merged into its neighbours, or nothing needs it." },
  inlined: { label: "inlined", text: "Its body, which stands in its place and launches nothing." },
  host: { label: "host", text: "A step on the host." },
  unreached: { label: "not reached", text: "Nothing here: the inputs of this report did not lead to it." },
};

function link(subject, text) {
  const button = html("button", {}, text);
  button.onclick = () => {
    visit(subject);
    byId("details").focus(); // as this button has gone
  };
  return [button, " "];
}

const partitionLink = (id) => link({ partition: id }, labelOf(id));
const tensorType = (dtype, shape) => `${dtype}[${shape.join(", ")}]`;
const lines = (texts) => texts.map((text) => html("div", {}, text));

const linksFact = (name, ids) => (ids.length ? fact(name, ids.map(partitionLink)) : []);
const listFact = (name, items) => (items.length ? fact(name, html("ul", { class: "names" }, items)) : []);

function nodeItem(index) {
  const { name, op_type, fate, partitions: own } = nodes[index];
  const [main] = mainPartitionsOf(index);
  const subject = own.length ? { partition: main, matched: name } : { node: index };
  return html("li", {}, link(subject, name), faint(`${op_type}, ${own.length ? `in ${main}` : FATES[fate].label}`));
}

function tensorItem(index) {
  const { name, type } = tensors[index];
  const isOutput = report.model.outputs.some((output) => output.name === name);
  return html("li", {}, link({ tensor: index }, name), faint(type + (isOutput ? ", an output" : "")));
}

function findingItem({ partitions: ids, node, cost, text }) {
  const count = ids.length > 1 ? `${formatCount(ids.length)} partitions` : "";
  const note = [count, cost, shortName(node ?? "", 22)].filter(Boolean).join(" \u00b7 ");
  return html("li", {}, link({ partition: ids[0] }, `#${ids[0]}`), text, faint(note));
}

const withCode = (text) => text.split("`").map((part, at) => (at % 2 ? html("code", {}, part) : part));
const adviceLine = (text) => html("p", { class: "advice" }, withCode(text));

function overviewDetails() {
  const findings = report.findings.map(({ title, items, advice }) => [
    html("h2", {}, title),
    advice.map(adviceLine),
    html("ul", { class: "items" }, items.map(findingItem)),
  ]);
  const about = report.header.map(([label, texts]) => fact(label, lines(texts)));
  const summary = html("div", { id: "fusion" }, report.summary.map((text) => html("p", {}, withCode(text))));
  return [summary, findings, html("h2", {}, "The model"), html("dl", {}, about)];
}

function workFacts({ seconds, floor_seconds, flops, bytes }) {
  const amounts = (per) => [...(flops ? [formatFlops(flops / per)] : []), formatBytes(bytes / per)];
  return [
    seconds === undefined ? [] : fact("Time", `${formatSeconds(seconds)}, ${formatShare(seconds, totalSeconds)} of all`),
    floor_seconds ? fact("Floor", formatSeconds(floor_seconds)) : [],
    fact("Work", amounts(1).join(", ")),
    seconds ? fact("Rate", amounts(seconds).map((amount) => `${amount}/s`).join(", ")) : [],
  ];
}

function tensorFacts({ id, input_dtypes, input_shapes, dtype, shape, workspace_bytes }) {
  const operands = input_shapes.map((sizes, at) => tensorType(input_dtypes[at], sizes));
  return [
    operands.length ? fact("Operands", lines(operands)) : [],
    fact("Result", tensorType(dtype, shape)),
    workspace_bytes ? fact("Workspace", formatBytes(workspace_bytes)) : [],
    fact("Arena", link({ memory: id }, `${formatBytes(report.in_use[id])} in use`)),
  ];
}

// The tensors that its nodes give to other nodes, or to none.
function givenBy(id) {
  const inside = new Set(members[id].filter((index) => mainPartitionsOf(index).includes(id)));
  const leaves = ({ readers: all }) => !all.length || all.some((reader) => !inside.has(reader));
  return [...inside].flatMap((index) => results[index]).filter((tensor) => leaves(tensors[tensor]));
}

function partitionDetails(partition, matched) {
  const { id, kind, backend, engine, ops, node, op_types, reason, why_copied, why_large, cudnn_graph, helper } = partition;
  const names = partition.nodes.map((name, at) =>
    html("li", {}, html("span", {}, name), " ", faint(op_types[at])),
  );
  const facts = [
    node === null ? [] : fact(helper ? "Added for" : "Node", html("code", {}, node)),
    matched && matched !== node ? fact("Includes", html("code", {}, matched)) : [],
    why_copied ? fact("Cause", why_copied) : [],
    fact("Ops", ops.join(" + ")),
    backend === "host" ? [] : [workFacts(partition), tensorFacts(partition)],
    fact("Backend", dot(backend), ` ${BACKENDS[backend]}`, engine ? `: ${engine}` : []),
    cudnn_graph ? fact(backend === "cudnn" ? "Its graph" : "On cuDNN", cudnn_graph.join(", ")) : [],
    fact(backend === "cudnn" ? "Ends" : "Why", reason),
    why_large ? fact("Memory", why_large) : [],
    linksFact("Reads", reads[id]),
    linksFact("Read by", readers[id]),
    names.length ? fact("Stands for", html("ul", { class: "names" }, names)) : [],
    helper ? [] : fact("Gives", html("ul", { class: "given" }, givenBy(id).map(tensorItem))),
  ];
  return [html("h2", {}, `Partition ${id}: ${kind}`), html("dl", {}, facts)];
}

function nodeDetails(index) {
  const { name, op_type, fate } = nodes[index];
  const facts = [
    fact("Op type", op_type),
    fact("Became", FATES[fate].text),
    listFact("Gives", results[index].map(tensorItem)),
    fate === "constant" ? [] : linksFact("Data from", partitionsBeyond(index, nodeSources)),
    linksFact("Ends up in", destinationsOf({ node: index })),
    listFact("Read by", nodeReaders[index].map(nodeItem)),
    listFact("Reads", operands[index].map(tensorItem)),
  ];
  return [html("h2", {}, name), html("dl", {}, facts)];
}

function tensorDetails(index) {
  const { name, type, producer, readers: all } = tensors[index];
  const facts = [
    type ? fact("Type", type) : [],
    listFact("Given by", [nodeItem(producer)]),
    linksFact("Ends up in", destinationsOf({ tensor: index })),
    listFact("Read by", all.map(nodeItem)),
  ];
  return [html("h2", {}, name), html("dl", {}, facts)];
}

function memoryDetails(id) {
  const row = ({ name, writer, bytes, first, last, in_place }) => {
    const note = in_place && first === id ? "written over an operand" : `until ${last}`;
    const source = writer === null ? faint("input, ") : link({ partition: writer }, `from ${writer}`);
    const cell = html("td", {}, html("code", {}, name), " ", source, faint(note));
    return html("tr", {}, html("td", {}, formatBytes(bytes)), cell);
  };
  const live = buffers.filter(({ first, last }) => first <= id && id <= last).sort((a, b) => b.bytes - a.bytes);
  const title = `${id === peak?.partition ? "Memory peak" : "Memory"}: ${formatBytes(report.in_use[id])}`;
  return [
    html("h2", {}, title),
    html("p", {}, live.length ? "Live at partition " : "The arena holds nothing at partition ", partitionLink(id)),
    html("table", { class: "tensors" }, live.map(row)),
  ];
}

function details(subject) {
  if (subject === OVERVIEW) return overviewDetails();
  if (subject === NO_MATCH) {
    return [html("h2", {}, "No match"), html("p", {}, "Try a part of a name, an op type, or a partition's number.")];
  }
  if ("partition" in subject) return partitionDetails(partitions[subject.partition], subject.matched);
  if ("tensor" in subject) return tensorDetails(subject.tensor);
  return "node" in subject ? nodeDetails(subject.node) : memoryDetails(subject.memory);
}
