// Keeps the graph, the arena, the list and the details on one subject.

const field = byId("search");
let matchingIds = null; // of the partitions that the query found, if there is a query
let hasEntered = false; // the first Enter stays on the best match

function select(subject) {
  const id = subject.partition ?? subject.memory;
  graph.mark(id);
  graph.emphasise("node" in subject ? partitionsBeyond(subject.node, nodeReaders) : matchingIds);
  arena.mark(id);
  list.mark(id, subject.node);
  byId("details").replaceChildren();
  filled(byId("details"), {}, details(subject)).scrollTop = 0;
}

function visit(subject) {
  select(subject);
  const id = "node" in subject ? partitionsBeyond(subject.node, nodeReaders)[0] : (subject.partition ?? subject.memory);
  if (id !== undefined) graph.reveal(id);
}

function countOf(ids, nodeCount) {
  const all = `${formatCount(partitions.length)} partitions`;
  if (ids === null) return `${all}, ${profiled ? "slowest first" : "in the order that they run"}`;
  if (!ids.length && !nodeCount) return "No match";
  const others = nodeCount ? `, and ${formatCount(nodeCount)} other ${nodeCount === 1 ? "node" : "nodes"}` : "";
  return `${formatCount(ids.length)} of ${all}${others}`;
}

function find() {
  const query = field.value.trim();
  const found = search(query);
  const ids = found.flatMap(({ partition }) => partition ?? []);
  [matchingIds, hasEntered] = [query ? ids : null, false];
  list.fill(found);
  byId("count").textContent = countOf(matchingIds, found.length - ids.length);
  select(query ? (found[0] ?? NO_MATCH) : OVERVIEW);
}

function showOverview() {
  field.value = "";
  find();
}

showHeader();
const graph = drawGraph(select);
const arena = drawArena(visit);
const list = makeList(visit);
find();

field.oninput = find;
byId("overview").onclick = showOverview;
onKeys(field, {
  ArrowUp: list.keys.ArrowUp,
  ArrowDown: list.keys.ArrowDown,
  Enter(event) {
    list.cycle(event.shiftKey ? -1 : hasEntered ? 1 : 0);
    hasEntered = true;
  },
});
onKeys(document, { Escape: showOverview });
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === field) return;
  event.preventDefault();
  field.select();
});
