// Draws the partitions, with pan and zoom.

const MARGIN = 16;
// The least scale at which a box shows all its text, its number and kind, its number, or nothing.
const DETAIL = { near: 0.55, far: 0.28, distant: 0.14, blank: 0 };
const DRAG_THRESHOLD = 4;

function drawBox({ id, backend, ops, node, seconds }, { x, y }, slowest) {
  const time = seconds === undefined ? "" : `${formatSeconds(seconds)} `;
  const share = ((BOX.width - 20) * seconds) / slowest;
  const left = 16 + 8 * String(id).length;
  return svg(
    "g",
    { class: `box ${backend}`, "data-id": id, transform: `translate(${x - BOX.width / 2} ${y})` },
    svg("title", {}, `${id}: ${ops.join(" + ")} on ${backend}`),
    svg("rect", { class: "body", width: BOX.width, height: BOX.height, rx: 7 }),
    share > 0 ? svg("rect", { class: "share", x: 10, y: BOX.height - 6, width: share, height: 3 }) : [],
    svg("text", { class: "brief", x: 10, y: 32 }, labelOf(id).slice(0, 13)),
    svg("text", { class: "number", x: 10, y: 18 }, String(id)),
    svg("text", { class: "ops", x: left + 4, y: 18 }, chain(ops, 25 - String(id).length)),
    svg("text", { class: "name", x: 10, y: 33 }, time + shortName(node ?? "", 30 - time.length)),
  );
}

// Edges overlap along lanes, so each stretch is drawn once.
const pathOf = (edges) => [...new Set(edges.flat())].join("");

function drawGraph(onSelect) {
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
    const detail = Object.keys(DETAIL).find((name) => view.scale >= DETAIL[name]) ?? "blank";
    scene.setAttribute("class", detail);
    // Zooming lays all text out again, so only the boxes in or near the window have any.
    const near = (at, length) => at > -length / 2 && at < length * 1.5;
    places.forEach(({ x, y }, id) => {
      const inSight = near(x * view.scale + view.x, bounds.width) && near(y * view.scale + view.y, bounds.height);
      boxes[id].classList.toggle("bare", detail === "blank" || !inSight);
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
      onSelect(pressed ? { partition: Number(pressed.dataset.id) } : OVERVIEW);
    }
  };

  byId("zoom-in").onclick = () => zoom(1.5);
  byId("zoom-out").onclick = () => zoom(1 / 1.5);
  byId("fit").onclick = fit;
  onKeys(frame, {
    ArrowLeft: () => pan(80, 0),
    ArrowRight: () => pan(-80, 0),
    ArrowUp: () => pan(0, 80),
    ArrowDown: () => pan(0, -80),
    "+": byId("zoom-in").onclick,
    "=": byId("zoom-in").onclick,
    "-": byId("zoom-out").onclick,
    0: fit,
  });
  fit();
  frame.append(scene);

  return {
    reveal: (id) => centre(places[id].x, places[id].y + BOX.height / 2, Math.max(view.scale, 0.9)),
    // Dims all other boxes, or none if `ids` is null.
    emphasise(ids) {
      const kept = new Set(ids);
      boxes.forEach((box, id) => box.classList.toggle("dimmed", ids !== null && !kept.has(id)));
    },
    mark(id) {
      scene.querySelector(".box.selected")?.classList.remove("selected");
      boxes[id]?.classList.add("selected");
      const edges = id === undefined ? [] : [...edgesInto(id), ...readers[id].map((r) => route(id, r))];
      selectedEdges.setAttribute("d", pathOf(edges));
    },
  };
}
