// Finds partitions, tensors, and the nodes that are in no partition, best first.

// How well a query matches, and then what it has found. Less is better.
const MATCH = { verbatim: 0, name: 1, type: 2, nameEnd: 3, words: 4 };
const FOUND = { mainNode: 0, otherNode: 1, looseNode: 2, helper: 3, unreached: 4, tensor: 5 };

const lowered = (texts) => texts.map((text) => text.toLowerCase());
const nodeTerms = nodes.map(({ name, op_type }, index) => {
  const types = lowered([op_type, op_type.split(".").at(-1)]);
  const given = lowered(results[index].map((tensor) => tensors[tensor].name));
  return { name: name.toLowerCase(), types, text: [name.toLowerCase(), ...types, ...given].join("\n") };
});
const partitionTerms = partitions.map(({ id, kind, ops, backend }) => {
  const types = lowered([kind, ...ops, backend, BACKENDS[backend]]);
  return { types, text: [...types, ...members[id].map((index) => nodeTerms[index].text)].join("\n") };
});
const usualOrder = partitions.toSorted((a, b) => (b.seconds ?? 0) - (a.seconds ?? 0)).map(({ id }) => id);

function matchOfTerms({ types, text }, query) {
  if (types.includes(query.lower)) return MATCH.type;
  return query.words.every((word) => text.includes(word)) ? MATCH.words : Infinity;
}

function matchOfNode(index, query) {
  const { name } = nodeTerms[index];
  if (name === query.lower) return nodes[index].name === query.text ? MATCH.verbatim : MATCH.name;
  const isAtAnEnd = name.startsWith(query.lower) || name.endsWith(query.lower);
  return Math.min(matchOfTerms(nodeTerms[index], query), isAtAnEnd ? MATCH.nameEnd : Infinity);
}

const byRank = (a, b) => a.match - b.match || a.found - b.found;

// `matched` is the name of the node that matched best, if one did.
function partitionHit(id, query) {
  const { node: main, helper } = partitions[id];
  const found = (isMain) => (helper ? FOUND.helper : isMain ? FOUND.mainNode : FOUND.otherNode);
  const own = query.lower.replace("#", "") === String(id) ? MATCH.name : matchOfTerms(partitionTerms[id], query);
  const hits = members[id].map((index) => {
    const { name } = nodes[index];
    return { match: matchOfNode(index, query), found: found(name === main), matched: name };
  });
  hits.push({ match: own, found: found(false) });
  const { matched, ...rank } = hits.filter(({ match }) => match < Infinity).sort(byRank)[0] ?? { match: Infinity };
  return { ...rank, subject: { partition: id, matched } };
}

function nodeHit({ fate, partitions: own }, index, query) {
  const found = fate === "unreached" ? FOUND.unreached : FOUND.looseNode;
  return { match: own.length ? Infinity : matchOfNode(index, query), found, subject: { node: index } };
}

// A part of a tensor's name finds its producer. An input or a weight is its own node.
function tensorHit({ name, producer }, index, query) {
  const isNamed = name.toLowerCase() === query.lower && name !== nodes[producer].name;
  const match = name === query.text ? MATCH.verbatim : MATCH.name;
  return { match: isNamed ? match : Infinity, found: FOUND.tensor, subject: { tensor: index } };
}

// Gives subjects. An empty query gives every partition.
function search(text) {
  if (!text) return usualOrder.map((id) => ({ partition: id }));
  const query = { text, lower: text.toLowerCase(), words: text.toLowerCase().split(/\s+/) };
  const hits = [
    ...usualOrder.map((id) => partitionHit(id, query)),
    ...nodes.map((node, index) => nodeHit(node, index, query)),
    ...tensors.map((tensor, index) => tensorHit(tensor, index, query)),
  ];
  return hits.filter(({ match }) => match < Infinity).sort(byRank).map(({ subject }) => subject);
}
