// Keeps the graph, the arena, the list and the details on one subject.

const field = byId("search");
let matchingIds = null; // of the partitions that the query found, if there is a query
let hasEntered = false; // the first Enter stays on the best match

function show(subject) {
  const id = subject.partition ?? subject.memory;
  const emphasised = destinationsOf(subject) ?? matchingIds;
  graph.mark(id);
  graph.emphasise(emphasised && [...emphasised, id]);
  arena.mark(id);
  list.mark(subject);
  byId("details").replaceChildren();
  filled(byId("details"), {}, details(subject)).scrollTop = 0;
}

function reveal(subject) {
  const id = subject.partition ?? subject.memory ?? destinationsOf(subject)?.[0];
  if (id !== undefined) graph.reveal(id);
}

function select(subject) {
  show(subject);
  writeAddress(subject, field.value.trim());
}

function visit(subject) {
  select(subject);
  reveal(subject);
}

function countOf(ids, nodeCount) {
  const all = `${formatCount(partitions.length)} partitions`;
  if (ids === null) return `${all}, ${profiled ? "slowest first" : "in the order that they run"}`;
  if (!ids.length && !nodeCount) return "No match";
  const others = nodeCount ? `, and ${formatCount(nodeCount)} other ${nodeCount === 1 ? "match" : "matches"}` : "";
  return `${formatCount(ids.length)} of ${all}${others}`;
}

// Fills the list, and gives the best subject.
function find() {
  const query = field.value.trim();
  const found = search(query);
  const ids = found.flatMap(({ partition }) => partition ?? []);
  [matchingIds, hasEntered] = [query ? ids : null, false];
  list.fill(found);
  byId("count").textContent = countOf(matchingIds, found.length - ids.length);
  return query ? (found[0] ?? NO_MATCH) : OVERVIEW;
}

function showOverview() {
  field.value = "";
  select(find());
}

function followAddress() {
  const { subject, query } = readAddress();
  field.value = query;
  const best = find();
  show(subject ?? best);
  if (subject) reveal(subject);
}

showHeader();
const graph = drawGraph(select);
const arena = drawArena(visit);
const list = makeList(visit);
followAddress();

onpopstate = followAddress;
field.oninput = () => select(find());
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
