// Unpacks the chart library and the charts' data, and draws them.

function unpack(id) {
  const bytes = Uint8Array.from(atob(document.getElementById(id).text), (c) => c.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).text();
}

function onNewWidth(watched, act) {
  let width = watched.clientWidth;
  new ResizeObserver(() => {
    if (watched.clientWidth === width) return;
    width = watched.clientWidth;
    requestAnimationFrame(act);
  }).observe(watched);
}

// On a narrow screen, a line's figures would push its text out of sight.
function showTargetedLine() {
  const number = document.querySelector("tr:target td:nth-last-child(2)");
  const region = number?.closest(".scroll");
  const isHidden = region && number.offsetLeft > region.clientWidth / 2 && region.clientWidth < 800;
  if (isHidden) region.scrollLeft = number.offsetLeft;
}

(async () => {
  const drawers = [];
  const drawAll = () => drawers.forEach((draw) => draw());
  setUpTheme(drawAll);
  document.querySelectorAll("figure.table").forEach(setUpTable);
  const [library, data] = await Promise.all([unpack("plotly"), unpack("charts")]);
  document.head.append(element("script", { text: library }));
  const charts = JSON.parse(data);
  onNewWidth(document.querySelector("main"), drawAll);
  for (const figure of document.querySelectorAll("figure.chart")) {
    const chart = charts[figure.id];
    const setUp = { bars: barsChart, roofline: rooflineChart }[chart.type] ?? seriesChart;
    const draw = setUp(figure, chart);
    drawers.push(draw);
    await draw();
  }
  // The charts have moved whatever the address points to.
  document.querySelector(":target")?.scrollIntoView();
  showTargetedLine();
  addEventListener("hashchange", showTargetedLine);
  document.body.dataset.ready = "";
})();
