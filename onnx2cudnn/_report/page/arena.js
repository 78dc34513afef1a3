// Draws each buffer as a rectangle: its lifetime across, and its place in the arena upwards.

function drawArena({ partitions, buffers, memory }, onSelect) {
  const plot = byId("arena");
  const count = partitions.length;
  const height = (bytes) => (1000 * bytes) / memory.arena_bytes;
  plot.setAttribute("viewBox", `0 0 ${count || 1} 1000`);
  plot.classList.toggle("sparse", count <= 250);
  for (const { role, offset, bytes, first, last } of buffers) {
    const attributes = {
      class: `buffer ${role === "result" ? partitions[first].backend : role}`,
      x: first,
      width: last - first + 1,
      y: 1000 - height(offset + bytes),
      height: height(bytes),
    };
    const title = `${role}, ${formatBytes(bytes)}, alive from partition ${first} to ${last}`;
    plot.append(svg("rect", attributes, svg("title", {}, title)));
  }
  const cursor = svg("rect", { class: "cursor", height: 1000 });
  plot.append(cursor);

  const labels = (id, ...texts) => filled(byId(id), {}, texts.map((text) => html("span", {}, text)));
  labels("arena-scale", formatBytes(memory.arena_bytes), "0");
  if (count) labels("arena-steps", "0", "partitions, in the order that they run", String(count - 1));

  plot.onclick = (event) => {
    const { left, width } = plot.getBoundingClientRect();
    const id = Math.floor(((event.clientX - left) / width) * count);
    if (id in partitions) onSelect(id);
  };

  return {
    mark(id) {
      filled(cursor, { x: id ?? 0, width: id === null ? 0 : 1 }, []);
      const alive = buffers.filter(({ first, last }) => first <= id && id <= last);
      // A result that is written over an operand shares its offset.
      const sizes = new Map(alive.map(({ offset, bytes }) => [offset, bytes]));
      byId("arena-note").textContent =
        id === null
          ? "Results have their backend's colour; inputs and workspaces are grey"
          : `${formatBytes(sum([...sizes.values()]))} in use at partition ${id}`;
    },
  };
}
