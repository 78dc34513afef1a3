// Draws the partitions, with pan and zoom.

const MARGIN = 16;
const LEGIBLE_SCALE = 0.33;
const DRAG_THRESHOLD = 4;

function drawBox(partition, { x, y }, slowest) {
  const { id, backend, ops, nodes, seconds } = partition;
  const time = seconds === undefined ? "" : `${formatSeconds(seconds)} `;
  const share = ((BOX.width - 20) * seconds) / slowest;
  return svg(
    "g",
    { class: `box ${backend}`, "data-id": id, transform: `translate(${x - BOX.width / 2} ${y})` },
    svg("title", {}, `${id}: ${ops.join(" + ")} on ${backend}`),
    svg("rect", { class: "body", width: BOX.width, height: BOX.height, rx: 7 }),
    share > 0 ? svg("rect", { class: "share", x: 10, y: BOX.height - 6, width: share, height: 3 }) : [],
    svg("text", { x: 10, y: 18 }, chain(ops, 24)),
    svg("text", { x: 10, y: 33 }, time + shortName(nodes[0] ?? "", 26 - time.length)),
  );
}

// Edges overlap along lanes, so each stretch is drawn once.
const pathOf = (edges) => [...new Set(edges.flat())].join("");

function drawGraph({ partitions, reads }, readers, onSelect) {
  const frame = byId("graph");
  const size = () => frame.getBoundingClientRect();
  const { width, height, places, route } = layOut(reads, readers, size());
  const edgesInto = (id) => reads[id].map((source) => route(source, id));
  const slowest = largest(partitions.map((partition) => partition.seconds ?? 0));
  const boxes = partitions.map((partition) => drawBox(partition, places[partition.id], slowest));
  const selectedEdges = svg("path", { class: "edge selected" });
  const allEdges = svg("path", { class: "edge", d: pathOf(partitions.flatMap(({ id }) => edgesInto(id))) });
  const scene = svg("g", { id: "scene" }, allEdges, selectedEdges, boxes);

  const view = { x: 0, y: 0, scale: 1 };
  const fittingScale = () =>
    Math.min((size().width - 2 * MARGIN) / width, (size().height - 2 * MARGIN) / height, 1.25);

  function pan(right, down) {
    const bounds = size();
    view.x += right;
    view.y += down;
    scene.setAttribute("transform", `translate(${view.x} ${view.y}) scale(${view.scale})`);
    const far = scene.classList.toggle("far", view.scale < LEGIBLE_SCALE);
    // Zooming lays all text out again, so only the boxes in or near the window have any.
    const near = (at, length) => at > -length / 2 && at < length * 1.5;
    places.forEach(({ x, y }, id) => {
      const inSight = near(x * view.scale + view.x, bounds.width) && near(y * view.scale + view.y, bounds.height);
      boxes[id].classList.toggle("bare", far || !inSight);
    });
  }

  function centre(x, y, scale) {
    Object.assign(view, { x: -x * scale, y: -y * scale, scale });
    pan(size().width / 2, size().height / 2);
  }

  function zoom(factor, x = size().width / 2, y = size().height / 2) {
    const scale = Math.min(Math.max(view.scale * factor, fittingScale() / 2), 3);
    const shift = 1 - scale / view.scale;
    view.scale = scale;
    pan((x - view.x) * shift, (y - view.y) * shift);
  }

  const zoomAt = (factor, x, y) => zoom(factor, x - size().left, y - size().top);
  const fit = () => centre(width / 2, height / 2, fittingScale());

  frame.addEventListener(
    "wheel",
    (event) => {
      event.preventDefault();
      const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
      zoomAt(Math.exp(-pixels * (event.ctrlKey ? 0.01 : 0.002)), event.clientX, event.clientY);
    },
    { passive: false },
  );

  // One pointer drags, and two pinch. One that hardly moved was a click.
  const pointers = new Map();
  let pressed, travelled;
  frame.onpointerdown = (event) => {
    if (event.button) return;
    [pressed, travelled] = [event.target.closest(".box"), pointers.size ? Infinity : 0];
    pointers.set(event.pointerId, event);
    frame.setPointerCapture(event.pointerId);
  };
  frame.onpointermove = (event) => {
    const before = pointers.get(event.pointerId);
    if (!before) return;
    const distance = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);
    const other = [...pointers.values()].find((pointer) => pointer !== before);
    pointers.set(event.pointerId, event);
    travelled += distance(event, before);
    if (!other) pan(event.clientX - before.clientX, event.clientY - before.clientY);
    else zoomAt(distance(event, other) / distance(before, other) || 1, other.clientX, other.clientY);
  };
  frame.onpointercancel = (event) => pointers.delete(event.pointerId);
  frame.onpointerup = (event) => {
    if (pointers.delete(event.pointerId) && travelled < DRAG_THRESHOLD) {
      onSelect(pressed && Number(pressed.dataset.id));
    }
  };

  const keys = {
    ArrowLeft: () => pan(80, 0),
    ArrowRight: () => pan(-80, 0),
    ArrowUp: () => pan(0, 80),
    ArrowDown: () => pan(0, -80),
    "+": (byId("zoom-in").onclick = () => zoom(1.5)),
    "-": (byId("zoom-out").onclick = () => zoom(1 / 1.5)),
    0: (byId("fit").onclick = fit),
  };
  frame.onkeydown = (event) => {
    if (!keys[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    keys[event.key]();
  };
  fit();
  frame.append(scene);

  return {
    boxes,
    reveal: (id) => centre(places[id].x, places[id].y + BOX.height / 2, Math.max(view.scale, 0.9)),
    mark(id) {
      const edges = id === null ? [] : [...edgesInto(id), ...readers[id].map((r) => route(id, r))];
      selectedEdges.setAttribute("d", pathOf(edges));
    },
  };
}
