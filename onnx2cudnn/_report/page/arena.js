// Draws each buffer as a rectangle: its lifetime across, and its place in the arena upwards.

const ARENA_HEIGHT = 1000;

function drawBuffer({ name, role, writer, offset, bytes, first, last }) {
  const height = (size) => (ARENA_HEIGHT * size) / (memory.arena_bytes || 1);
  const attributes = {
    class: `buffer ${role === "workspace" || writer === null ? role : partitions[writer].backend}`,
    x: first,
    width: last - first + 1,
    y: ARENA_HEIGHT - height(offset + bytes),
    height: height(bytes),
  };
  return svg("rect", attributes, svg("title", {}, `${name}: ${formatBytes(bytes)}, from partition ${first} to ${last}`));
}

function drawArena(onSelect) {
  const plot = byId("arena");
  const count = partitions.length;
  const cursor = svg("rect", { class: "cursor", height: ARENA_HEIGHT });
  const peakMark = peak ? svg("path", { class: "peak", d: `M${peak.partition + 0.5} 0V${ARENA_HEIGHT}` }) : [];
  const attributes = { viewBox: `0 0 ${count || 1} ${ARENA_HEIGHT}`, "aria-valuemax": Math.max(count - 1, 0) };
  filled(plot, attributes, [buffers.map(drawBuffer), cursor, peakMark]);
  plot.classList.toggle("sparse", count <= 250);

  const labels = (id, ...texts) => filled(byId(id), {}, texts.map((text) => html("span", {}, text)));
  labels("arena-scale", formatBytes(memory.arena_bytes), "0");
  if (count) labels("arena-steps", "0", "partitions, in the order that they run", String(count - 1));

  const choose = (id) => onSelect({ memory: id });
  byId("peak").hidden = !peak;
  if (peak) byId("peak").textContent = `Peak: ${formatBytes(peak.bytes)} at partition ${peak.partition}`;
  byId("peak").onclick = () => choose(peak.partition);
  plot.onclick = (event) => {
    const { left, width } = plot.getBoundingClientRect();
    const id = Math.floor(((event.clientX - left) / width) * count);
    if (id in partitions) choose(id);
  };
  let marked;
  onKeys(plot, stepping("ArrowLeft", "ArrowRight", () => marked ?? -1, () => count - 1, choose));

  return {
    mark(id) {
      marked = id;
      const note = id === undefined ? "" : `${formatBytes(report.in_use[id])} in use at partition ${id}`;
      filled(cursor, { x: id ?? 0, width: id === undefined ? 0 : 1 }, []);
      filled(plot, { "aria-valuenow": id ?? 0, "aria-valuetext": note }, []);
      byId("arena-note").textContent = note || "Results have their backend's colour; inputs and workspaces are grey";
    },
  };
}
