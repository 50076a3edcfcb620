// Draws curves with Plotly. It reads markup in any text that it is given, so users' text never goes to it.

const OPTIONS = { displayModeBar: false, showTips: false };
const MARKED_POINTS = 40;

const drawn = new WeakMap();

// Each line is { series, color, label }. `color` names a CSS variable, and `label` is a text of our own.
export function drawChart(element, lines, axis, rangemode) {
  const style = getComputedStyle(element);
  const colorOf = (name) => style.getPropertyValue(`--${name}`).trim();
  const traces = lines.flatMap((line) => tracesOf(line, axis, colorOf(line.color)));
  const content = JSON.stringify(traces);
  if (drawn.get(element) === content) return;
  drawn.set(element, content);

  const scale = { gridcolor: colorOf("rule"), zeroline: false, automargin: true, exponentformat: "B" };
  const layout = {
    margin: { l: 44, r: 8, t: 8, b: 24, pad: 4 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: style.fontFamily, size: 11, color: colorOf("quiet") },
    xaxis: { ...scale, showgrid: false, nticks: 7, ticksuffix: axis === "seconds" ? " s" : "", hoverformat: ",.6~r" },
    yaxis: { ...scale, rangemode, nticks: 6, hoverformat: ",.4~g" },
    showlegend: false,
    hovermode: "x unified",
    hoverlabel: { bgcolor: colorOf("card"), bordercolor: colorOf("rule"), font: { color: colorOf("ink") } },
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger must be able to scroll the page
    uirevision: axis, // new data leaves the zoom as it is
  };
  Plotly.react(element, traces, layout, OPTIONS);
}

function tracesOf({ series, label }, axis, color) {
  const x = series[axis];
  const mean = {
    x,
    y: series.mean,
    name: label,
    mode: x.length <= MARKED_POINTS ? "lines+markers" : "lines",
    line: { color, width: 1.75 },
    marker: { size: 4 },
    hovertemplate: label ? "%{y}" : "%{y}<extra></extra>",
  };
  if (!series.low) return [mean];
  const edge = { x, mode: "lines", line: { width: 0, simplify: false }, hoverinfo: "skip" };
  return [{ ...edge, y: series.low }, { ...edge, y: series.high, fill: "tonexty", fillcolor: `${color}40` }, mean];
}
