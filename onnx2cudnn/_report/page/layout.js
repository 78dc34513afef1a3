// Puts partitions in rows, and wraps the rows into columns as a newspaper does, so that a deep
// model fills the window. An edge that skips rows runs in a lane beside them.

const BOX = { width: 212, height: 44, gap: 16 };
const ROW_GAP = 24;
const ROW_PITCH = BOX.height + ROW_GAP;
const LANE_GAP = 10;
const GUTTER = 48;
const WIDEST_ROW = 3;

// Each partition goes as high as it can, and then sinks to just above its first reader.
function assignRows(reads, readers) {
  const rows = [];
  const rowOf = [];
  const hasRoom = (row) => (rows[row] ??= []).length < WIDEST_ROW;
  reads.forEach((sources, id) => {
    let row = Math.max(largest(sources.map((source) => rowOf[source] + 1)), rows.length - 8);
    while (!hasRoom(row)) row++;
    rows[(rowOf[id] = row)].push(id);
  });
  for (let id = reads.length - 1; id >= 0; id--) {
    if (!readers[id].length) continue;
    let row = readers[id].reduce((top, reader) => Math.min(top, rowOf[reader]), Infinity) - 1;
    while (row > rowOf[id] && !hasRoom(row)) row--;
    rows[rowOf[id]].splice(rows[rowOf[id]].indexOf(id), 1);
    rows[(rowOf[id] = row)].push(id);
  }
  return rows.filter((row) => row.length);
}

// Gives each partition its row and its distance from the middle, ordered as its sources are.
function placeBoxes(rows, reads) {
  const boxes = [];
  const pull = (id) => sum(reads[id].map((source) => boxes[source].offset)) / (reads[id].length || 1);
  rows.forEach((ids, row) => {
    ids.sort((a, b) => pull(a) - pull(b) || a - b);
    ids.forEach((id, at) => {
      boxes[id] = { row, offset: (at - (ids.length - 1) / 2) * (BOX.width + BOX.gap) };
    });
  });
  return boxes;
}

// All the readers of a partition share its lane. Short lanes go innermost.
// Gives how far each row then reaches, on either side.
function placeLanes(rows, boxes, readers) {
  const half = rows.map((ids) => (ids.length * (BOX.width + BOX.gap) - BOX.gap) / 2);
  const left = [...half];
  const right = [...half];
  const spans = boxes
    .map((box, id) => ({ box, from: box.row + 1, to: largest(readers[id].map((r) => boxes[r].row)) }))
    .filter(({ from, to }) => from < to)
    .sort((a, b) => a.to - a.from - (b.to - b.from));
  for (const { box, from, to } of spans) {
    const [leftmost, rightmost] = [left, right].map((side) => largest(side.slice(from, to)) + LANE_GAP);
    box.lane = leftmost + box.offset < rightmost - box.offset ? -leftmost : rightmost;
    (box.lane < 0 ? left : right).fill(Math.abs(box.lane), from, to);
  }
  return { left, right };
}

function wrapped(reach, depth) {
  const columns = [];
  let width = 0;
  for (let top = 0; top < reach.left.length; top += depth) {
    const middle = width + largest(reach.left.slice(top, top + depth));
    width = middle + largest(reach.right.slice(top, top + depth)) + GUTTER;
    columns.push({ middle, gutter: width - GUTTER / 2 });
  }
  return { columns, depth, width: Math.max(width - GUTTER, 0), height: depth * ROW_PITCH };
}

// The wrapping that can be shown largest in the window.
function bestWrapping(reach, window) {
  const scale = ({ width, height }) => Math.min(window.width / width, window.height / height, 1);
  let best = wrapped(reach, reach.left.length || 1);
  for (let count = 2; count <= Math.min(reach.left.length / 4, 100); count++) {
    const other = wrapped(reach, Math.ceil(reach.left.length / count));
    if (scale(other) > scale(best)) best = other;
  }
  return best;
}

// Gives the centre of each box's top, and routes edges as lists of SVG paths.
function layOut(reads, readers, window) {
  const rows = assignRows(reads, readers);
  const boxes = placeBoxes(rows, reads);
  const { columns, depth, width, height } = bestWrapping(placeLanes(rows, boxes, readers), window);
  const columnOf = (row) => columns[Math.floor(row / depth)];
  const topOf = (row) => (row % depth) * ROW_PITCH + ROW_GAP / 2;

  function route(source, target) {
    const stretches = [];
    const cross = (row, from, to) => {
      const [x0, y0] = [columnOf(row).middle + from, topOf(row) + BOX.height];
      const [x1, y1] = [columnOf(row + 1).middle + to, topOf(row + 1)];
      const { gutter } = columnOf(row);
      const turn = ROW_GAP / 2;
      stretches.push(
        y1 > y0
          ? `M${x0} ${y0}C${x0} ${y0 + turn} ${x1} ${y0 + turn} ${x1} ${y1}`
          : `M${x0} ${y0}q0 ${turn} ${turn} ${turn}H${gutter - turn}q${turn} 0 ${turn} ${-turn}` +
              `V${y1}q0 ${-turn} ${turn} ${-turn}H${x1 - turn}q${turn} 0 ${turn} ${turn}`,
      );
    };
    let { row, offset } = source;
    while (row + 1 < target.row) {
      cross(row, offset, source.lane);
      const top = row + 1;
      row = Math.min(target.row, top - (top % depth) + depth) - 1;
      offset = source.lane;
      stretches.push(`M${columnOf(row).middle + offset} ${topOf(top)}V${topOf(row) + BOX.height}`);
    }
    cross(row, offset, target.offset);
    return stretches;
  }

  return {
    width,
    height,
    places: boxes.map(({ row, offset }) => ({ x: columnOf(row).middle + offset, y: topOf(row) })),
    route: (source, target) => route(boxes[source], boxes[target]),
  };
}
