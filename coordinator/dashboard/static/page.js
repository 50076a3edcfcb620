// Asks for the run's state again and again, and shows it. The server decides what to say about the run.

import { metricsInSight, onWanted, showCharts } from "./charts.js";
import { byId, count, element, fill, pair, score, showText } from "./dom.js";
import { noticeItem, showPanels } from "./panels.js";

const UPDATE_MS = 2000;
const HURRY_MS = 100;
const TIMEOUT_MS = 15000;
const PAGE = `page=${document.body.dataset.page}`;
const SILENT = "This address has stopped answering. The page shows what it last heard, and keeps trying.";
const CLOSED = "The run has ended, and this address is closed.";
const REFUSED = "Another run answers at this address.";

let state = null;
let trouble = null; // why the last request brought no state
let plotly = null; // its script, once that has been asked for
let isHurried = false; // whether a chart has come in sight, and lacks its values
let wake = () => {};

async function follow() {
  for (;;) {
    const asked = performance.now();
    const mayWait = state?.share_read === 1 && !trouble && !isHurried;
    const address = `state?${PAGE}&${new URLSearchParams(metricsInSight().map((name) => ["metric", name]))}`;
    isHurried = false;
    trouble = await ask(mayWait ? `${address}&wait` : address);
    if (!trouble) loadPlotly();
    update();
    const hasJustArrived = !trouble && !mayWait;
    const left = (hasJustArrived || (isHurried && !trouble) ? HURRY_MS : UPDATE_MS) - (performance.now() - asked);
    if (left > 0) await new Promise((resolve) => setTimeout((wake = resolve), left));
  }
}

// Returns what went wrong, if anything did.
async function ask(address) {
  try {
    const reply = await fetch(address, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (!reply.ok) return reply.status === 401 ? REFUSED : SILENT;
    const body = await reply.json();
    if (!body.unreadable) state = body;
    return body.unreadable;
  } catch {
    return SILENT;
  }
}

// It is large, so it comes after the first state.
function loadPlotly() {
  if (plotly) return;
  plotly = Object.assign(element("script"), { src: "plotly.js", onload: update, onerror: () => (plotly = null) });
  document.head.append(plotly);
}

// The coordinator of a run that has ended waits a few seconds for this.
function leave() {
  fetch(`leave?${PAGE}`, { keepalive: true }).catch(() => {});
}

function update() {
  if (state?.is_last && window.Plotly && !trouble) leave();
  const hasEnded = state?.status.phase === "ended";
  const isClosed = hasEnded && (state.is_last || trouble === SILENT) && trouble !== REFUSED;
  const isReading = state?.share_read < 1;
  const reading = isReading && `Reading the metrics: ${Math.floor(100 * state.share_read)}%. The curves show a sample.`;
  showText("banner-text", isClosed ? CLOSED : trouble || reading || null);
  byId("banner").hidden = byId("banner-text").hidden;
  byId("reopen").hidden = !isClosed && trouble !== SILENT && trouble !== REFUSED;
  showVerdict(trouble && !hasEnded ? { label: "Not answering", tone: "bad" } : state.verdict);
  if (state && !document.hidden) showRun(!hasEnded && !trouble && state.status.state !== "not answering");
}

// The title is all that a hidden tab shows.
function showVerdict({ label, tone, detail }) {
  document.title = [label, state?.status.name, "Muster"].filter(Boolean).join(" · ");
  showText("phase", label);
  showText("detail", detail);
  byId("phase").dataset.tone = byId("detail").dataset.tone = tone;
  byId("detail").classList.toggle("traceback", Boolean(state?.status.error));
}

function showRun(isCurrent) {
  const { status } = state;
  showText("name", status.name);
  showText("dir", status.dir.split(/[\\/]/).slice(-2).join("/"));
  byId("dir").title = status.dir;
  fill(byId("cautions"), state.cautions.map((text) => element("li", text)));
  const fresh = state.fresh_notices.map((notice) => ({ ...notice, text: notice.text.split("\n")[0] }));
  fill(byId("fresh-notices"), fresh.map(noticeItem).reverse());
  showFigures(status, isCurrent);
  showPanels(state, isCurrent);
  fill(byId("config"), Object.entries(state.config).map(([key, value]) => pair(key, value)));
  showCharts(state);
}

function showFigures(status, isCurrent) {
  const hasEnded = status.phase === "ended";
  const budget = status.simulator_budget ? [element("small", ` of ${count(status.simulator_budget)}`, "quiet")] : [];
  const fresh = status.final_eval_return === null ? [] : [pair("Best policy, fresh seeds", score(status.final_eval_return))];
  fill(byId("figures"), [
    pair("Last evaluation", score(status.eval_return)),
    pair("Best evaluation", score(status.best_eval_return)),
    ...fresh,
    pair("Training return", score(status.episode_return)),
    pair("Env steps", count(status.env_steps)),
    pair("Simulator steps", [count(status.simulator_steps), ...budget]),
    pair(hasEnded ? "Steps/s on average" : "Steps/s now", count(hasEnded || isCurrent ? state.speed : null)),
    pair("Time", state.time),
    pair("Restarts", count(status.restarts)),
    pair("Env restarts", count(status.env_restarts)),
  ]);
  byId("progress").hidden = status.progress === null;
  byId("progress").value = status.progress ?? 0;
}

document.addEventListener("visibilitychange", () => state && update());
addEventListener("pagehide", leave);
onWanted(() => {
  isHurried = true;
  if (!trouble) wake();
});
follow();
