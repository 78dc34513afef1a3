// The report, and what follows from it.
//
// The page shows one subject at a time: OVERVIEW, NO_MATCH, { partition }, { memory }, { node } or
// { tensor }. The first two are ids of partitions, and the others are indices in `nodes` and `tensors`.

const OVERVIEW = {};
const NO_MATCH = {};
const BACKENDS = { cudnn: "cuDNN", cublas: "cuBLASLt", kernel: "Generated kernel", host: "Host" };

const report = JSON.parse(byId("data").textContent);
const { partitions, model_nodes: nodes, tensors, reads, buffers, memory, peak } = report;

function inverted(lists, count) {
  const inverse = Array.from({ length: count }, () => []);
  lists.forEach((targets, index) => targets.forEach((target) => inverse[target].push(index)));
  return inverse;
}

const readers = inverted(reads, partitions.length);
const members = inverted(nodes.map((node) => node.partitions), partitions.length);
const nodeSources = nodes.map((node) => node.sources);
const nodeReaders = inverted(nodeSources, nodes.length);
const results = inverted(tensors.map(({ producer }) => [producer]), nodes.length);
const operands = inverted(tensors.map((tensor) => tensor.readers), nodes.length);

const profiled = partitions.some((partition) => "seconds" in partition);
const secondsOf = (some) => sum(some.map((partition) => partition.seconds ?? 0));
const totalSeconds = secondsOf(partitions);

function labelOf(id) {
  const { kind, ops } = partitions[id];
  return `${id} ${["pointwise", "control"].includes(kind) ? ops[0] : kind}`;
}

// Without its helpers, unless it has nothing else.
function mainPartitionsOf(index) {
  const own = nodes[index].partitions.filter((id) => !partitions[id].helper);
  return own.length ? own : nodes[index].partitions;
}

// The nearest partitions along `edges` from a node, through those that launch nothing. `first` may
// narrow its own edges, as to the readers of one result.
function partitionsBeyond(start, edges, first = edges[start]) {
  const found = new Set();
  const seen = new Set([start]);
  for (const index of seen) {
    for (const next of index === start ? first : edges[index]) {
      const { fate, partitions: own } = nodes[next];
      // A constant takes only the shape of a tensor, so the tensor's data goes no further.
      const isCut = fate === "constant" && nodes[start].fate !== "constant";
      if (own.length && fate !== "inlined") mainPartitionsOf(next).forEach((id) => found.add(id));
      else if (!isCut) seen.add(next);
    }
  }
  return [...found].sort((a, b) => a - b);
}

// The partitions that a node's or a tensor's data ends up in. Null for any other subject.
function destinationsOf({ node, tensor }) {
  if (tensor !== undefined) return partitionsBeyond(tensors[tensor].producer, nodeReaders, tensors[tensor].readers);
  return node === undefined ? null : partitionsBeyond(node, nodeReaders);
}
