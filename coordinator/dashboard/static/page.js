// Asks for the run's state again and again, and shows it. All text enters the page as text nodes.

import { drawChart } from "./charts.js";

const UPDATE_MS = 2000;
const HURRY_MS = 100;
const TIMEOUT_MS = 20000;
const RETURNS = [
  { name: "episode_return", label: "training", color: "first" },
  { name: "eval_return", label: "evaluation", color: "second" },
];
const ENDINGS = { interrupted: "Interrupted", failed: "Failed" };

const byId = (id) => document.getElementById(id);
const cards = new Map();
let state = null;
let trouble = null; // why the last request brought no state

async function follow() {
  for (;;) {
    const asked = performance.now();
    const mayWait = state?.share_read === 1 && !trouble;
    try {
      const reply = await fetch(mayWait ? "state?wait" : "state", { signal: AbortSignal.timeout(TIMEOUT_MS) });
      if (reply.ok) state = await reply.json();
      trouble = reply.ok ? null : reply.status === 401 ? "refused" : "silent";
    } catch {
      trouble = "silent";
    }
    setTimeout(show); // after the next request is on its way: the run's end reaches only a page that is asking
    const hasJustArrived = !trouble && !mayWait;
    const left = (hasJustArrived ? HURRY_MS : UPDATE_MS) - (performance.now() - asked);
    if (left > 0) await new Promise((wake) => setTimeout(wake, left));
  }
}

function show() {
  if (document.hidden) return;
  showText("banner", bannerText());
  if (!state) return;
  const { status } = state;
  const isCurrent = status.phase !== "ended" && state.is_live && !trouble;
  showHeader(status, isCurrent);
  showFigures(status);
  showWorkers(status, isCurrent);
  showText("bottleneck", status.bottleneck ?? "The bottleneck is not known yet.");
  fill(byId("roles"), Object.entries(state.time_shares).map(timeBar));
  const notices = status.notices.map((notice) => element("li", notice.text)).reverse();
  fill(byId("notices"), notices.length ? notices : [element("li", "None.", "quiet")]);
  fill(byId("config"), Object.entries(state.config).map(([key, value]) => pair(key, value)));
  showCharts();
}

function bannerText() {
  if (trouble === "refused") return "Another run answers at this address now. Open the link that it printed.";
  if (!state) return trouble && "Nothing answers at this address. This page keeps trying.";
  const again = "To open this page again, run: muster status DIR --serve";
  if (trouble && state.status.phase === "ended") return `The run has ended, and this address is closed. ${again}`;
  if (trouble) return `This address has stopped answering. The page shows what it last heard, and keeps trying. ${again}`;
  if (state.share_read < 1) {
    return `Reading the metrics: ${Math.floor(100 * state.share_read)}%. Meanwhile the curves show a sample of the rows.`;
  }
  if (!state.is_live && state.status.phase !== "ended") {
    return "No coordinator answers for this run. This is the last state that it wrote down.";
  }
  return null;
}

function showHeader(status, isCurrent) {
  const ending = ENDINGS[status.stop_reason] ?? `Finished: stop.${status.stop_reason}`;
  const phase = status.phase === "stopping" ? "Stopping" : "Running";
  document.title = `${status.name} · Muster`;
  showText("name", status.name);
  showText("dir", status.dir.split(/[\\/]/).slice(-2).join("/"));
  byId("dir").title = status.dir;
  showText("phase", status.phase === "ended" ? ending : isCurrent ? phase : "Not answering");
  byId("phase").dataset.tone = status.error ? "bad" : isCurrent ? "good" : "";
  showText("failure", status.error);
}

function showFigures(status) {
  fill(byId("figures"), [
    pair("Evaluation return", score(status.eval_return)),
    pair("Best evaluation", score(status.best_eval_return)),
    pair("Training return", score(status.episode_return)),
    pair("Env steps", count(status.env_steps)),
    pair("Steps per second", count(status.steps_per_second)),
    pair("Time", duration(status.seconds)),
    pair("Restarts", count(status.restarts)),
    pair("Env restarts", count(status.env_restarts)),
  ]);
  byId("progress").hidden = status.progress === null;
  byId("progress").value = status.progress ?? 0;
}

function showWorkers(status, isCurrent) {
  const workers = status.workers.toSorted((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
  const rows = workers.map((worker) =>
    element("tr", [
      element("td", worker.name),
      element("td", status.phase === "ended" ? "done" : taskOf(worker), "task"),
      ...[worker.steps_per_second, worker.lag, worker.restarts].map((value) => element("td", count(value), "number")),
      element("td", worker.host, "quiet"),
    ]),
  );
  fill(byId("workers").tBodies[0], rows);
  byId("workers").hidden = !rows.length;
  showText("waiting", isCurrent ? `Waiting for ${status.waiting_for}` : rows.length ? null : "None is connected.");
}

function taskOf({ tasks, activity }) {
  return tasks.length ? [tasks.join("; "), element("span", ` · ${activity}`, "quiet")] : activity;
}

function timeBar([role, shares]) {
  const [bar, legend] = [element("div", [], "bar"), element("p", [element("b", role)], "legend")];
  for (const [phase, share] of Object.entries(shares)) {
    const percent = Math.round(100 * share);
    if (!percent) continue;
    const [part, entry] = [element("span"), element("span", `${phase} ${percent}%`)];
    part.dataset.color = entry.dataset.color = phase;
    part.style.flexGrow = percent;
    bar.append(part);
    legend.append(entry);
  }
  return element("div", [legend, bar]);
}

function showCharts() {
  const metrics = new Map(Object.entries(state.metrics));
  const returns = RETURNS.map((line) => ({ ...line, series: metrics.get(line.name) }));
  showChart("headline-charts", "Return", returns);
  showChart("headline-charts", "Env steps per second", [{ series: state.throughput, color: "first" }], "tozero");
  for (const [name, series] of metrics) {
    const lines = [{ series, color: "first" }];
    if (name.includes("loss")) showChart("loss-charts", name, lines);
    else if (byId("more").open && !RETURNS.some((line) => line.name === name)) showChart("other-charts", name, lines);
  }
}

function showChart(place, title, lines, rangemode = "normal") {
  const key = `${place} ${title}`;
  if (!cards.has(key)) {
    const legend = element("p", [], "legend");
    for (const { label, color } of lines.filter((line) => line.label)) {
      legend.appendChild(element("span", label)).dataset.color = color;
    }
    const chart = element("div", [], "chart");
    byId(place).append(element("section", [element("header", [element("h2", title), legend]), chart], "card"));
    cards.set(key, chart);
    new ResizeObserver(() => chart.data && chart.offsetWidth && Plotly.Plots.resize(chart)).observe(chart);
  }
  const filled = lines.filter((line) => line.series?.mean.length);
  if (filled.length) drawChart(cards.get(key), filled, byId("axis").querySelector(":checked").value, rangemode);
}

function element(tag, content = [], className = "") {
  const made = Object.assign(document.createElement(tag), className && { className });
  made.append(...[content].flat());
  return made;
}

function pair(term, value) {
  return element("div", [element("dt", term), element("dd", value)]);
}

// What has not changed is left alone, so that a selection in it survives.
function fill(parent, children) {
  const old = parent.children;
  if (old.length !== children.length || children.some((child, index) => !child.isEqualNode(old[index]))) {
    parent.replaceChildren(...children);
  }
}

function showText(id, text) {
  byId(id).hidden = !text;
  if (byId(id).textContent !== (text ?? "")) byId(id).textContent = text;
}

function count(value) {
  return value === null ? "–" : Math.abs(value) < 10 ? score(value) : Math.round(value).toLocaleString("en");
}

function score(value) {
  const digits = Math.abs(value) >= 10 ? { maximumFractionDigits: 1 } : { maximumSignificantDigits: 3 };
  return value === null ? "–" : value.toLocaleString("en", digits);
}

function duration(total) {
  const [hours, minutes, seconds] = [total / 3600, (total / 60) % 60, total % 60].map(Math.floor);
  return hours ? `${hours} h ${minutes} min` : minutes ? `${minutes} min ${seconds} s` : `${seconds} s`;
}

byId("axis").addEventListener("change", show);
byId("more").addEventListener("toggle", show);
document.addEventListener("visibilitychange", show);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", show);
follow();
