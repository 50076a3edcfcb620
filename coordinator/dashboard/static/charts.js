// Gives each chart a card, draws those that are in sight, and zooms them all together.

import { arrange } from "./arrange.js";
import { byId, element, fill, showText } from "./dom.js";
import { plot } from "./plot.js";

const FEW_INFO_CHARTS = 8; // with more, their section starts folded
const MOST_ASKED_FOR = 120; // metrics, so that the address stays short
const SPEED = { place: "headline-charts", title: "Env steps per second", lines: [{ color: "first" }], isFromZero: true };
const LEFT_OUT = "This run has too many metrics for a chart each. metrics.jsonl has them all.";

const cards = new Map(); // by a chart's key
const inSight = new Set(); // of cards
let charts = new Map();
let shown = null; // the state that is drawn
let zoom = null; // the stretch of the x axis that is drawn, or null for all of it
let want = () => {};

const axis = () => byId("axis").querySelector(":checked").value;
const lookout = new IntersectionObserver(
  (changes) => {
    for (const { target, isIntersecting } of changes) inSight[isIntersecting ? "add" : "delete"](target);
    showCharts();
  },
  { rootMargin: "300px" },
);

// Of very many metrics, the server sends only those that are asked for.
export function metricsInSight() {
  const lines = [...charts].flatMap(([key, chart]) => (inSight.has(cards.get(key)) ? chart.lines : []));
  return lines.flatMap((line) => line.name ?? []).slice(0, MOST_ASKED_FOR);
}

// `callback` is called when a chart in sight lacks its values.
export function onWanted(callback) {
  want = callback;
}

export function showCharts(state = shown) {
  if (state?.status.run !== shown?.status.run) startOver();
  if (!(shown = state)) return;
  byId("steps-axis").textContent = state.counts_updates ? "Updates" : "Env steps";
  charts = arrange(state).set("speed", SPEED);
  for (const key of cards.keys()) if (!charts.has(key)) removeCard(key);
  const range = zoom ?? [0, 1.02 * end() || 1];
  const sought = byId("find").value.trim().toLowerCase();
  for (const [key, chart] of charts) {
    if (!cards.has(key)) cards.set(key, newCard(chart));
    const card = cards.get(key);
    card.hidden = ![chart.title, ...chart.lines.map((line) => line.name)].join(" ").toLowerCase().includes(sought);
    if (inSight.has(card) && !card.hidden) draw(card, chart, range);
  }
  const infoCount = byId("info-charts").children.length;
  if (infoCount && byId("info").hidden) Object.assign(byId("info"), { hidden: false, open: infoCount <= FEW_INFO_CHARTS });
  showText("info-count", `(${infoCount} charts)`);
  const isFound = [...cards.values()].some((card) => !card.hidden);
  showText("chart-note", state.has_left_out ? LEFT_OUT : isFound ? null : "No chart has that in its name.");
  byId("tools").classList.toggle("zoomed", zoom !== null);
  if (metricsInSight().some((name) => state.metrics[name] === null)) want();
}

function startOver() {
  for (const key of cards.keys()) removeCard(key);
  byId("info").hidden = true;
  zoom = null;
}

function removeCard(key) {
  const card = cards.get(key);
  window.Plotly?.purge(card.lastChild);
  lookout.unobserve(card);
  inSight.delete(card);
  cards.delete(key);
  card.remove();
}

function newCard({ place, title }) {
  const header = element("header", [element("h2", title), element("p", [], "legend")]);
  const card = byId(place).appendChild(element("section", [header, element("div", [], "chart")], "card"));
  lookout.observe(card);
  return card;
}

function draw(card, { lines, limit, isFromZero }, range) {
  lines = lines.map((line) => ({ ...line, series: line.name ? shown.metrics[line.name] : shown.throughput }));
  const filled = lines.filter((line) => line.series?.mean.length);
  const isSent = lines.every((line) => line.series !== null);
  if (limit !== undefined) {
    const line = { label: "limit", color: "bad", dash: "dash", series: { [axis()]: range, mean: [limit, limit] } };
    lines.push(line);
    filled.push(line);
  }
  const entries = lines.filter((line) => line.label).map(({ label, color }) => {
    const entry = element("span", label);
    entry.dataset.color = color;
    return entry;
  });
  fill(card.querySelector(".legend"), entries);
  card.lastChild.dataset.lack = filled.length || !isSent ? "Loading" : "No values yet";
  if (filled.length && isSent && window.Plotly) plot(card.lastChild, filled, { axis: axis(), range, isFromZero }, zoomTo);
}

// Where the x axis ends. All charts share it, so a single point has an axis like any other.
function end() {
  return Math.max(0, ...Object.values(shown?.metrics ?? {}).map((series) => series?.[axis()].at(-1) ?? 0));
}

function zoomTo(range) {
  zoom = range;
  showCharts();
}

// Makes the stretch that is drawn `scale` times as wide, and moves it by `shift` of its width.
function move(scale, shift) {
  const [from, to] = zoom ?? [0, end()];
  const width = scale * (to - from);
  const start = Math.max(0, Math.min((from + to - width) / 2 + shift * width, end() - width));
  zoomTo(width < end() ? [start, start + width] : null);
}

for (const button of byId("zoom").children) {
  button.addEventListener("click", () => move(Number(button.dataset.scale), Number(button.dataset.shift)));
}
byId("find").addEventListener("input", () => {
  const isSearching = Boolean(byId("find").value.trim());
  byId("more").open = isSearching;
  byId("info").open = isSearching || byId("info-charts").children.length <= FEW_INFO_CHARTS;
  byId("panels").hidden = isSearching; // which would stand between the charts that are found
  showCharts();
});
byId("axis").addEventListener("change", () => zoomTo(null));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => showCharts());
