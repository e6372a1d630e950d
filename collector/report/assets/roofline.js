// The roofline plot. A click or the arrow keys select an operator, the one with most time first.

const BOUND_STYLES = {
  compute: ["compute-bound", BLUE], memory: ["memory-bound", ORANGE],
  launches: ["launch-bound", PURPLE], null: ["bound not known", GREY],
};
const RATE_PREFIXES = ["", "k", "M", "G", "T", "P", "E"];
const HOVER_CHARACTERS = 70;

// Powers of ten. Plotly's own ticks would write 10^9 as "1B".
function decades([low, high], name) {
  const powers = [];
  for (let power = Math.ceil(low); power <= high; power++) powers.push(power);
  return powers.length < 2 ? { exponentformat: "SI" }
    : { tickvals: powers.map((power) => 10 ** power), ticktext: powers.map(name) };
}

function rateName(power) {
  const prefix = RATE_PREFIXES[Math.floor(power / 3)];
  return prefix === undefined ? `1e${power}` : `${10 ** (power % 3)} ${prefix}FLOP/s`;
}

// Each axis as powers of ten, with room for the circles and for where the roofs begin.
function rooflineExtent({ points, roofs, slopes }) {
  const ridges = roofs.flatMap((roof) => slopes.map((slope) => roof.flops / slope.bytes));
  const around = (values, below, above) => [
    Math.log10(Math.min(...values)) - below, Math.log10(Math.max(...values)) + above,
  ];
  return {
    x: around([...points.map((each) => each.x), ...ridges, ...ridges.map((x) => 5 * x)], 0.3, 0.6),
    y: around([...points.map((each) => each.y), ...roofs.map((each) => each.flops)], 0.3, 0.45),
  };
}

function roofTraces({ roofs, slopes }, extent) {
  const [left, right] = extent.x.map((power) => 10 ** power);
  const line = (x, y, dash) => ({
    type: "scatter", mode: "lines", x, y, hoverinfo: "skip", showlegend: false,
    line: { color: themeColour("quiet"), width: 1.5, dash },
  });
  const ridge = (roof, slope) => roof.flops / slope.bytes;
  return [
    ...roofs.map((each) => line([ridge(each, slopes[0]), right], [each.flops, each.flops])),
    ...slopes.map((each, at) => line(
      [left, ridge(roofs[0], each)], [left * each.bytes, roofs[0].flops],
      at < slopes.length - 1 ? "dot" : "solid",
    )),
  ];
}

// The highest line of each sort has its name above it, and any other below.
function roofNames({ roofs, slopes }) {
  const name = ({ text }, at, place) => ({
    text: plain(text), yanchor: at ? "top" : "bottom", showarrow: false, ...place,
  });
  const onSlope = (slope, at) => {
    const y = Math.log10(roofs[0].flops) - 0.5;
    return name(slope, at, { x: y - Math.log10(slope.bytes), y, xanchor: at ? "left" : "right" });
  };
  const onRoof = (roof, at) => name(roof, at, { xref: "paper", x: 1, xanchor: "right", y: Math.log10(roof.flops) });
  return [...roofs.map(onRoof), ...slopes.map(onSlope)];
}

// Returns the function that draws it.
function rooflineChart(figure, chart) {
  const plot = figure.querySelector(".plot");
  const { points } = chart;
  const whole = rooflineExtent(chart);
  const mostTime = Math.max(...points.map((each) => each.time));
  const showDetails = addDetails(figure);
  let view = null;
  let selected = -1;
  let isListening = false;

  const hover = (point) => point.about.map(([name, text]) => {
    const brief = text.length > HOVER_CHARACTERS ? `${text.slice(0, HOVER_CHARACTERS)}…` : text;
    return name === "operator" ? `<b>${plain(brief)}</b>` : `${name}: ${plain(brief)}`;
  }).join("<br>");

  function circles([bound, [name, color]]) {
    const own = [...points.keys()].filter((at) => String(points[at].bound) === bound);
    const each = (value) => own.map((at) => value(points[at], at));
    return own.length === 0 ? [] : {
      type: "scatter", mode: "markers", name, customdata: own, hoverinfo: "text",
      x: each((point) => point.x), y: each((point) => point.y), hovertext: each(hover),
      marker: {
        color, opacity: 0.7, size: each((point) => Math.max(40 * Math.sqrt(point.time / mostTime), 5)),
        line: {
          color: each((_, at) => themeColour(at === selected ? "text" : "page")),
          width: each((_, at) => (at === selected ? 3 : 0.5)),
        },
      },
    };
  }

  async function draw() {
    const { x, y } = view ?? whole;
    const traces = [...roofTraces(chart, whole), ...Object.entries(BOUND_STYLES).flatMap(circles)];
    const intensity = (power) => (10 ** power).toLocaleString("en", { maximumSignificantDigits: 1 });
    await drawPlot(plot, traces, {
      height: plot.clientWidth < 600 ? 400 : 460,
      margin: { l: 60, r: 10, t: 28, b: 40 },
      hovermode: "closest",
      showlegend: true,
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", itemsizing: "constant" },
      annotations: roofNames(chart),
      xaxis: axis({ type: "log", range: [...x], title: { text: "FLOPs per byte" }, ...decades(x, intensity) }),
      yaxis: axis({ type: "log", range: [...y], ...decades(y, rateName) }),
    });
    reset.disabled = !view;
    if (isListening) return;
    isListening = true;
    plot.on("plotly_relayout", (change) => {
      const isZoom = "xaxis.range[0]" in change || "yaxis.range[0]" in change;
      if (isZoom) show({ x: [...plot.layout.xaxis.range], y: [...plot.layout.yaxis.range] });
    });
    plot.on("plotly_doubleclick", () => show(null));
    plot.on("plotly_click", ({ points: [point] }) => select(point.customdata));
  }

  function show(range) {
    view = range;
    draw();
  }

  function select(at) {
    selected = at;
    showDetails(at < 0 ? [] : points[at].about);
    draw();
  }

  const move = (by) => () => select(Math.min(Math.max(selected + by, 0), points.length - 1));
  const reset = button("Reset", () => show(null));
  addControls(figure, reset);
  listenForKeys(plot, {
    "ArrowLeft": move(-1), "ArrowRight": move(1), "Home": () => select(0),
    "End": () => select(points.length - 1), "Escape": () => select(-1), "0": () => show(null),
  });
  return draw;
}
