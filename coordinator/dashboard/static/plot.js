// Draws one chart with Plotly. It reads markup in any text that it is given, so labels go to it escaped.

const OPTIONS = { displayModeBar: false, showTips: false, doubleClick: false };
const MARKED_POINTS = 40;

const drawn = new WeakMap();

// Each line is { series, color, label, dash }, and `color` names a CSS variable. `range` is the stretch of the x axis.
// `onZoom` gets the stretch of the x axis that was dragged over, or null after a double click.
export function plot(element, lines, { axis, range, isFromZero }, onZoom) {
  const style = getComputedStyle(element);
  const colorOf = (name) => style.getPropertyValue(`--${name}`).trim();
  const traces = lines.flatMap((line) => tracesOf(line, axis, range, colorOf(line.color)));
  const [content, isNew] = [JSON.stringify([traces, range]), !drawn.has(element)];
  if (drawn.get(element) === content) return;
  drawn.set(element, content);

  const scale = { gridcolor: colorOf("rule"), zeroline: false, automargin: true, exponentformat: "B" };
  const layout = {
    margin: { l: 44, r: 8, t: 8, b: 24, pad: 4 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: style.fontFamily, size: 11, color: colorOf("quiet") },
    xaxis: { ...scale, showgrid: false, nticks: 7, ticksuffix: axis === "seconds" ? " s" : "", hoverformat: ",.6~r" },
    yaxis: { ...scale, nticks: 6, hoverformat: ",.4~g", fixedrange: true, ...yScale(traces, isFromZero) },
    showlegend: false,
    hovermode: "x unified",
    hoverlabel: { bgcolor: colorOf("card"), bordercolor: colorOf("rule"), font: { color: colorOf("ink") } },
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger must be able to scroll the page
  };
  layout.xaxis.range = [...range];
  Plotly.react(element, traces, layout, OPTIONS);
  if (!isNew) return;
  new ResizeObserver(() => element.offsetWidth && Plotly.Plots.resize(element)).observe(element);
  element.on("plotly_doubleclick", () => onZoom(null));
  element.on("plotly_relayout", (change) => {
    if ("xaxis.range[0]" in change || "xaxis.range[1]" in change) onZoom([...element.layout.xaxis.range]);
  });
}

// Left to itself, Plotly draws a constant between -1 and 1, and writes 0.0003 as 300μ.
function yScale(traces, isFromZero) {
  const values = traces.flatMap((trace) => trace.y);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const size = Math.max(-low, high);
  const notation = size < 1 ? { exponentformat: "e", minexponent: 6 } : {};
  if (isFromZero) return { ...notation, rangemode: "tozero" };
  return high - low < 1e-6 * size ? { ...notation, range: [low - size / 2, high + size / 2] } : notation;
}

// Only the points in the range and the next on each side, so that the y axis fits what is in sight.
function tracesOf({ series, label, dash }, axis, [from, to], color) {
  const all = series[axis];
  const inSight = (values) => values.filter((_, at) => (all[at + 1] ?? all[at]) >= from && (all[at - 1] ?? all[at]) <= to);
  const x = inSight(all);
  const mean = {
    x,
    y: inSight(series.mean),
    name: label?.replaceAll("&", "&amp;").replaceAll("<", "&lt;"),
    mode: x.length <= MARKED_POINTS && dash !== "dash" ? "lines+markers" : "lines",
    line: { color, width: 1.75, dash },
    marker: { size: 4 },
    hovertemplate: label ? "%{y}" : "%{y}<extra></extra>",
  };
  if (!series.low) return [mean];
  const edge = { x, mode: "lines", line: { width: 0, simplify: false }, hoverinfo: "skip" };
  const band = { ...edge, y: inSight(series.high), fill: "tonexty", fillcolor: `${color}40` };
  return [{ ...edge, y: inSight(series.low) }, band, mean];
}
