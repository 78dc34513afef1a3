// The title, the totals and the legend.

function showHeader() {
  document.title = `${report.title} \u00b7 onnx2cudnn`;
  byId("title").textContent = report.title;
  filled(byId("about"), {}, report.header.map(([label, texts]) => fact(label, texts.join("; "))));

  const figures = [
    ["partitions", formatCount(partitions.length)],
    ["ONNX nodes", formatCount(report.nodes)],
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
    if (own.length) byId("legend").append(html("li", {}, dot(backend), name, faint(note)));
  }
}
