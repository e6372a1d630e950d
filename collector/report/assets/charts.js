// Line and stacked charts, and what all charts share.

const PLOT_OPTIONS = { displayModeBar: false, responsive: true, showTips: false };
const LINE_COLOURS = [
  "#3b82d6", "#e8863a", "#3aa374", "#d65f8e", "#8f6fd1", "#b59a1f", "#2fa5b8", "#8b939e",
];
const ACTIVITY_COLOURS = {
  "computing": "#3b82d6", "operators": "#3b82d6", "computing and communicating": "#3aa374",
  "communicating": "#e8863a", "communication": "#e8863a", "copying": "#8f6fd1",
  "waiting for the device, by collector": "#b7a3e3",
  "waiting for the device": "#8f6fd1", "waiting for data": "#d65f8e",
  "garbage collection": "#b59a1f", "compilation": "#2fa5b8",
};
const UNITS = {
  time: [["s", 1e9], ["ms", 1e6], ["µs", 1e3], ["ns", 1]],
  bytes: [["GiB", 2 ** 30], ["MiB", 2 ** 20], ["KiB", 2 ** 10], ["B", 1]],
};

// Plotly reads a subset of HTML in every text that it is given.
function plain(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function unitFor(value, kind) {
  return UNITS[kind].find(([, size]) => value >= size) ?? UNITS[kind].at(-1);
}

function amount(value, kind = "time") {
  const [name, size] = unitFor(value, kind);
  return `${Number((value / size).toPrecision(3))} ${name}`;
}

function axis(settings) {
  const line = themeColour("line");
  return { gridcolor: line, linecolor: line, zeroline: false, automargin: true, ...settings };
}

function layout(settings) {
  return {
    paper_bgcolor: themeColour("page"),
    plot_bgcolor: themeColour("page"),
    font: { color: themeColour("text"), family: "system-ui, sans-serif", size: 12 },
    hoverlabel: {
      bgcolor: themeColour("panel"),
      bordercolor: themeColour("line"),
      font: { color: themeColour("text") },
      align: "left",
    },
    ...settings,
  };
}

// Returns the function that draws it.
function seriesChart(figure, chart) {
  const isStack = chart.type === "stack";
  const most = Math.max(0, ...chart.series.map((each) => Math.max(...each.y)));
  const [unit, size] = unitFor(most / 2, chart.unit);
  const count = Math.max(0, ...chart.series.map((each) => each.x.length));
  const traces = chart.series.map((each, at) => ({
    type: isStack ? "bar" : "scatter",
    mode: count <= 100 ? "lines+markers" : "lines",
    name: plain(each.name),
    x: each.x,
    y: each.y.map((value) => value / size),
    hovertext: each.y.map((value) => `${plain(each.name)}: ${amount(value, chart.unit)}`),
    hoverinfo: "text",
    line: { width: 1.5 },
    marker: {
      size: 4,
      color: isStack ? (ACTIVITY_COLOURS[each.name] ?? "#9aa3ae") : LINE_COLOURS[at],
    },
  }));
  // A few steps read better as long bars than as fat columns.
  const isSideways = isStack && count <= 6;
  const along = axis({ title: { text: chart.x }, type: isStack ? "category" : "linear" });
  const across = axis({ ticksuffix: ` ${unit}`, rangemode: "tozero", fixedrange: true });
  if (isStack) Object.assign(along, { nticks: 12, showgrid: false });
  else if (chart.x === "step" && count <= 12) along.dtick = 1;
  if (isSideways) {
    for (const each of traces) Object.assign(each, { x: each.y, y: each.x, orientation: "h" });
    Object.assign(along, { autorange: "reversed", fixedrange: true, ticklabelstandoff: 6 });
  }
  return () => Plotly.react(figure.querySelector(".plot"), traces, layout({
    height: isSideways ? 70 + 30 * count : 240,
    margin: { l: 60, r: 10, t: 28, b: isSideways ? 24 : 40 },
    barmode: "stack",
    bargap: 0.15,
    hovermode: isSideways ? "y unified" : "x unified",
    showlegend: traces.length > 1 || isStack || chart.unit === "bytes",
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    xaxis: isSideways ? across : along,
    yaxis: isSideways ? along : across,
  }), PLOT_OPTIONS);
}
