// Flame views and timelines. Plotly gets only the bars in view, so that zooming stays quick.

const ROW_PIXELS = 19;
const CHARACTER_PIXELS = 6.4;
const KIND_HUES = {
  module: 150, range: 45, op: 210, api: 185, kernel: 265, memcpy: 320, memset: 320,
  communication: 20,
};

function barColour([name, kind], note) {
  if (note === "never finished") return "#ff9c9c";
  if (!(kind in KIND_HUES)) return "#c3c9d1";
  const shade = [...name].reduce((sum, letter) => (sum * 31 + letter.codePointAt(0)) % 997, 0);
  return `hsl(${KIND_HUES[kind] + (shade % 17) - 8}, 62%, ${70 + (shade % 13)}%)`;
}

// Neighbours that are each under a pixel wide become one bar, with a `count`.
function barsInView(chart, [low, high], pixel) {
  const bars = [];
  const lastOfRow = [];
  for (const at of chart.order) {
    const start = Math.max(chart.start[at], low);
    const end = Math.min(chart.start[at] + chart.length[at], high);
    if (end < start) continue;
    const last = lastOfRow[chart.row[at]];
    const isTiny = end - start < pixel;
    if (isTiny && last?.isTiny && start - last.end < pixel) {
      last.end = end;
      last.count += 1;
    } else {
      bars.push((lastOfRow[chart.row[at]] = { at, start, end, isTiny, count: 1 }));
    }
  }
  return bars;
}

function barTrace(chart, bars, pixel, size) {
  const label = (bar) => chart.labels[chart.label[bar.at]];
  const text = (bar) => {
    const room = Math.floor((bar.end - bar.start) / pixel / CHARACTER_PIXELS) - 1;
    const [whole, kind] = label(bar);
    if (bar.count > 1 || room < 4) return "";
    if (whole.length <= room) return plain(whole);
    // What tells names apart is the end of a module's path, and what follows a namespace.
    if (kind === "module") return plain(`…${whole.slice(1 - room)}`);
    const name = whole.replace(/^(void )?(\w+::)*(evaluate_function: )?/, "");
    return plain(name.length <= room ? name : `${name.slice(0, room - 1)}…`);
  };
  const hover = (bar) => {
    if (bar.count > 1) return `${bar.count} short spans`;
    const [name, kind, shapes] = label(bar);
    const lines = [name, `${amount(chart.length[bar.at])}, ${kind}`, shapes, chart.note[bar.at]];
    return lines.flatMap((line) => line.match(/.{1,80}/gu) ?? []).map(plain).join("<br>");
  };
  return {
    type: "bar",
    orientation: "h",
    base: bars.map((bar) => bar.start / size),
    x: bars.map((bar) => Math.max(bar.end - bar.start - pixel / 2, pixel) / size),
    y: bars.map((bar) => chart.row[bar.at]),
    width: 0.92,
    text: bars.map(text),
    textposition: "inside",
    insidetextanchor: "start",
    constraintext: "none",
    textangle: 0,
    textfont: { color: "#14171c", size: 11 },
    hovertext: bars.map(hover),
    hoverinfo: "text",
    marker: { color: bars.map((bar) => barColour(label(bar), chart.note[bar.at])) },
  };
}

function barsLayout(chart, view, [unit, size]) {
  const rows = Math.max(...chart.row) + 1;
  const longest = Math.max(0, ...chart.tracks.map(([, name]) => name.length));
  const rule = ([row]) => ({
    type: "line", xref: "paper", x0: 0, x1: 1, y0: row - 0.5, y1: row - 0.5,
    line: { color: themeColour("quiet"), width: 0.5 },
  });
  return layout({
    height: rows * ROW_PIXELS + 32,
    margin: { l: longest * CHARACTER_PIXELS + 16, r: 16, t: 26, b: 6 },
    hovermode: "closest",
    shapes: chart.tracks.slice(1).map(rule),
    xaxis: axis({
      range: view.map((time) => time / size), side: "top", ticksuffix: ` ${unit}`,
      automargin: false,
    }),
    yaxis: axis({
      range: [rows - 0.5, -0.5], fixedrange: true, showgrid: false, automargin: false,
      ticklabelstandoff: 4,
      tickvals: chart.tracks.map(([row]) => row),
      ticktext: chart.tracks.map(([, name]) => plain(name)),
    }),
  });
}

// Returns the function that draws it.
function barsChart(figure, chart) {
  const plot = figure.querySelector(".plot");
  const end = Math.max(10, ...chart.start.map((start, at) => start + chart.length[at]));
  const unit = unitFor(end / 2, "time");
  chart.order = [...chart.start.keys()].sort((a, b) => chart.start[a] - chart.start[b]);
  let view = [0, end];
  let bars = [];
  let isListening = false;

  async function draw() {
    const settings = barsLayout(chart, view, unit);
    const pixel = (view[1] - view[0]) / Math.max(plot.clientWidth - settings.margin.l - 16, 100);
    bars = barsInView(chart, view, pixel);
    const options = { ...PLOT_OPTIONS, doubleClick: false };
    await Plotly.react(plot, [barTrace(chart, bars, pixel, unit[1])], settings, options);
    figure.querySelector("output").value = `${amount(view[1] - view[0])} in view`;
    if (isListening) return;
    isListening = true;
    plot.on("plotly_relayout", () => show(...plot.layout.xaxis.range.map((x) => x * unit[1])));
    plot.on("plotly_doubleclick", () => show(0, end));
    plot.on("plotly_click", ({ points: [point] }) => {
      const { at, count, start, end: last } = bars[point.pointIndex];
      if (count > 1) show(start, last);
      else show(chart.start[at], chart.start[at] + chart.length[at]);
    });
  }

  function show(low, high) {
    const width = Math.min(Math.max(high - low, 10), end);
    const start = Math.min(Math.max(low, 0), end - width);
    view = [start, start + width];
    draw();
  }

  const move = (left, right) => () => {
    const width = view[1] - view[0];
    show(view[0] + left * width, view[1] + right * width);
  };
  const controls = [
    ["Zoom in", "+", ["+", "="], move(0.25, -0.25)],
    ["Zoom out", "−", ["-"], move(-0.5, 0.5)],
    ["Earlier", "←", ["ArrowLeft"], move(-0.25, -0.25)],
    ["Later", "→", ["ArrowRight"], move(0.25, 0.25)],
    ["Reset", "Reset", ["0"], () => show(0, end)],
  ];
  const caption = figure.querySelector("figcaption");
  caption.append(document.createElement("output"));
  for (const [name, textContent, , onclick] of controls) {
    const button = document.createElement("button");
    caption.append(Object.assign(button, { textContent, onclick, title: name, ariaLabel: name }));
  }
  plot.tabIndex = 0;
  figure.addEventListener("keydown", (event) => {
    const control = controls.find(([, , keys]) => keys.includes(event.key));
    if (!control || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    control[3]();
  });
  return draw;
}
