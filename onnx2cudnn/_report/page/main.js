// The summary, the list and the details, and what ties them to the two drawings.

const BACKENDS = { cudnn: "cuDNN", cublas: "cuBLASLt", kernel: "Generated kernel", host: "Host" };

const report = JSON.parse(byId("data").textContent);
const { partitions, reads, memory } = report;
const readers = partitions.map(() => []);
reads.forEach((sources, id) => sources.forEach((source) => readers[source].push(id)));
const profiled = partitions.some((partition) => "seconds" in partition);
const secondsOf = (some) => sum(some.map((partition) => partition.seconds ?? 0));
const totalSeconds = secondsOf(partitions);

const dot = (backend) => html("span", { class: `dot ${backend}` });
const fact = (name, ...content) => [html("dt", {}, name), html("dd", {}, ...content)];

function showSummary() {
  document.title = `${report.title} \u00b7 onnx2cudnn`;
  byId("title").textContent = report.title;
  const source = report.predicted ? "predicted from rules: no GPU was asked" : "as built on a GPU";
  byId("subtitle").textContent = `${report.precision}, ${source}`;
  const figures = [
    ["partitions", formatCount(partitions.length)],
    ["ONNX nodes in them", formatCount(new Set(partitions.flatMap(({ nodes }) => nodes)).size)],
    ["weights", formatBytes(memory.weights_bytes)],
    [`arena, of ${formatBytes(memory.unshared_bytes)} unshared`, formatBytes(memory.arena_bytes)],
  ];
  if (!report.predicted) figures.push(["largest workspace", formatBytes(memory.workspace_bytes)]);
  if (profiled) figures.push(["summed over partitions", formatSeconds(totalSeconds)]);
  byId("summary").append(...figures.map((figure) => html("div", {}, fact(...figure))));

  for (const [backend, name] of Object.entries(BACKENDS)) {
    const own = partitions.filter((partition) => partition.backend === backend);
    const seconds = secondsOf(own);
    const note = formatCount(own.length) + (seconds ? ` \u00b7 ${formatShare(seconds, totalSeconds)} of the time` : "");
    if (own.length) byId("legend").append(html("li", {}, dot(backend), name, html("span", { class: "faint" }, note)));
  }
}

function link(id, attributes, ...content) {
  const button = html("button", attributes, ...content);
  button.onclick = () => visit(id);
  return button;
}

function listRow({ id, backend, ops, nodes, seconds }) {
  const cells = [
    html("span", { class: "number" }, String(id)),
    dot(backend),
    html("span", {}, chain(ops, 23)),
    html("span", { class: "name" }, shortName(nodes[0] ?? "", profiled ? 15 : 23)),
    seconds === undefined ? [] : html("span", { class: "time" }, formatSeconds(seconds)),
  ];
  return html("li", { class: backend }, link(id, {}, ...cells));
}

function measurements({ seconds, floor_seconds, flops, bytes }) {
  const rates = [
    ...(flops ? [inUnits(flops / seconds / 1e6, ["MFLOP/s", "GFLOP/s", "TFLOP/s"])] : []),
    `${formatBytes(bytes / seconds)}/s`,
  ];
  return [
    fact("Time", `${formatSeconds(seconds)}, ${formatShare(seconds, totalSeconds)} of all`),
    floor_seconds ? fact("Floor", formatSeconds(floor_seconds)) : [],
    seconds ? fact("Rate", rates.join(", ")) : [],
  ].flat();
}

function details(partition) {
  const { id, backend, ops, nodes, reason, engine, dtype, shape } = partition;
  const links = (name, ids) =>
    ids.length ? fact(name, ids.map((other) => link(other, {}, `${other} ${partitions[other].kind}`))) : [];
  const names = nodes.map((name) => html("li", {}, name));
  const facts = html(
    "dl",
    {},
    fact("Backend", dot(backend), ` ${BACKENDS[backend]}`),
    engine ? fact("Engine", engine) : [],
    fact("Ops", ops.join(" + ")),
    shape ? fact("Result", `${dtype}[${shape.join(", ")}]`) : [],
    partition.workspace_bytes ? fact("Workspace", formatBytes(partition.workspace_bytes)) : [],
    "seconds" in partition ? measurements(partition) : [],
    fact("Why", reason),
    links("Reads", reads[id]),
    links("Read by", readers[id]),
    fact("Nodes", nodes.length ? formatCount(nodes.length) : "none of its own"),
  );
  return [html("h2", {}, `Partition ${id}: ${partition.kind}`), facts, html("ul", {}, names)];
}

let selected = null;

function select(id) {
  for (const elements of [graph.boxes, rows]) {
    elements[selected]?.classList.remove("selected");
    elements[id]?.classList.add("selected");
  }
  selected = id;
  graph.mark(id);
  arena.mark(id);
  const hint = html("p", { class: "faint" }, "Choose a partition to see its nodes, and why it ends where it does.");
  byId("details").replaceChildren(...(id === null ? [hint] : details(partitions[id])));
  if (id === null) return;
  const list = byId("list");
  const top = rows[id].getBoundingClientRect().top - list.getBoundingClientRect().top;
  const outOfSight = top < 0 || top > list.clientHeight - rows[id].offsetHeight;
  if (outOfSight && rows[id].isConnected) list.scrollTop += top - list.clientHeight / 2;
}

function visit(id) {
  select(id);
  graph.reveal(id);
}

// Gives the partitions that hold every word of the query, in the list's order.
function search() {
  const words = byId("search").value.toLowerCase().split(" ").filter(Boolean);
  const found = listed.filter(({ id }) => {
    const matches = words.every((word) => searchable[id].includes(word));
    graph.boxes[id].classList.toggle("dimmed", !matches);
    return matches;
  });
  byId("list").replaceChildren(...found.map(({ id }) => rows[id]));
  const share = words.length ? `${formatCount(found.length)} of ` : "";
  const order = profiled ? "slowest first" : "in the order that they run";
  byId("count").textContent = `${share}${formatCount(partitions.length)} partitions, ${order}`;
  return found;
}

showSummary();
const graph = drawGraph(report, readers, select);
const arena = drawArena(report, visit);
const rows = partitions.map(listRow);
const listed = [...partitions].sort((a, b) => (b.seconds ?? 0) - (a.seconds ?? 0));
const searchable = partitions.map(({ nodes, ops, backend }) =>
  [...nodes, ...ops, backend, BACKENDS[backend]].join("\n").toLowerCase(),
);
search();
select(null);

byId("search").oninput = search;
byId("search").onkeydown = (event) => {
  const found = event.key === "Enter" ? search() : [];
  const current = found.findIndex(({ id }) => id === selected);
  if (found.length) visit(found.at((event.shiftKey ? Math.max(current, 0) - 1 : current + 1) % found.length).id);
};
document.onkeydown = (event) => {
  if (event.key !== "/" || event.target === byId("search")) return;
  event.preventDefault();
  byId("search").select();
};
