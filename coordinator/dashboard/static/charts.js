// Gives each metric a chart, and zooms them all together.

import { byId, element } from "./dom.js";
import { plot } from "./plot.js";

const RETURNS = [
  { name: "episode_return", label: "training", color: "first" },
  { name: "eval_return", label: "evaluation", color: "second" },
];
// Any other metric goes to the first place whose pattern its name matches.
const PLACES = [
  { id: "env-charts", pattern: /^eval_(return|info|final)\//, color: "second" },
  { id: "env-charts", pattern: /^(episode_return|info|final|controls)\//, color: "first" },
  { id: "env-charts", pattern: /^league\/(rating|points)$/, color: "first" },
  { id: "env-charts", pattern: /^eval_(against\/|wins$|losses$)/, color: "second" },
  { id: "loss-charts", pattern: /loss/, color: "first" },
  { id: "other-charts", pattern: /^eval_/, color: "second" },
  { id: "other-charts", pattern: /^/, color: "first" },
];

const charts = new Map();
let shown = null; // the state that is drawn
let zoom = null; // the stretch of the x axis that is drawn, or null for all of it

const axis = () => byId("axis").querySelector(":checked").value;

export function showCharts(state = shown) {
  if (state?.status.run !== shown?.status.run) startOver();
  if (!(shown = state)) return;
  byId("steps-axis").textContent = state.counts_updates ? "Updates" : "Env steps";
  const metrics = new Map(Object.entries(state.metrics));
  showChart("headline-charts", "Return", RETURNS.map((line) => ({ ...line, series: metrics.get(line.name) })));
  showChart("headline-charts", "Env steps per second", [{ series: state.throughput, color: "first" }], true);
  for (const [name, series] of metrics) {
    const { id, color } = PLACES.find((place) => place.pattern.test(name));
    const isInSight = id !== "other-charts" || byId("more").open;
    if (isInSight && !RETURNS.some((line) => line.name === name)) showChart(id, name, [{ series, color }]);
  }
  byId("tools").classList.toggle("zoomed", zoom !== null);
}

function startOver() {
  for (const chart of charts.values()) {
    window.Plotly?.purge(chart);
    chart.closest(".card").remove();
  }
  charts.clear();
  zoom = null;
}

function showChart(place, title, lines, isFromZero = false) {
  const key = `${place} ${title}`;
  if (!charts.has(key)) {
    const legend = element("p", [], "legend");
    for (const { label, color } of lines.filter((line) => line.label)) {
      legend.appendChild(element("span", label)).dataset.color = color;
    }
    const chart = element("div", [], "chart");
    byId(place).append(element("section", [element("header", [element("h2", title), legend]), chart], "card"));
    charts.set(key, chart);
  }
  const filled = lines.filter((line) => line.series?.mean.length);
  charts.get(key).dataset.lack = filled.length ? "Loading" : "No values yet";
  if (filled.length && window.Plotly) plot(charts.get(key), filled, { axis: axis(), zoom, isFromZero }, zoomTo);
}

function zoomTo(range) {
  zoom = range;
  showCharts();
}

// Makes the stretch that is drawn `scale` times as wide, and moves it by `shift` of its width.
function move(scale, shift) {
  const end = Math.max(0, ...Object.values(shown?.metrics ?? {}).map((series) => series[axis()].at(-1)));
  const [from, to] = zoom ?? [0, end];
  const width = scale * (to - from);
  const start = Math.max(0, Math.min((from + to - width) / 2 + shift * width, end - width));
  zoomTo(width < end ? [start, start + width] : null);
}

for (const button of byId("zoom").children) {
  button.addEventListener("click", () => move(Number(button.dataset.scale), Number(button.dataset.shift)));
}
byId("axis").addEventListener("change", () => zoomTo(null));
byId("more").addEventListener("toggle", () => showCharts());
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => showCharts());
