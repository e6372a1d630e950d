// Unpacks the chart library and the charts' data, and draws them.

function unpack(id) {
  const bytes = Uint8Array.from(atob(document.getElementById(id).text), (c) => c.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).text();
}

(async () => {
  const drawers = [];
  setUpTheme(() => drawers.forEach((draw) => draw()));
  document.querySelectorAll("figure.table").forEach(setUpTable);
  const [library, data] = await Promise.all([unpack("plotly"), unpack("charts")]);
  document.head.append(Object.assign(document.createElement("script"), { text: library }));
  const charts = JSON.parse(data);
  for (const figure of document.querySelectorAll("figure[data-chart]")) {
    const chart = charts[figure.dataset.chart];
    const draw = (chart.type === "bars" ? barsChart : seriesChart)(figure, chart);
    drawers.push(draw);
    await draw();
  }
  document.body.dataset.ready = "";
})();
