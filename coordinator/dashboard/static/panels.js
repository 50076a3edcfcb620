// The cards below the charts. To add one, list it here: `content` gives its elements, and without any it is hidden.

import { byId, count, element, fill, table } from "./dom.js";

const PANELS = [
  { id: "workers", title: "Workers", width: "wide", content: workers },
  { id: "roles", title: "Where the time goes", width: "narrow", content: timeShares },
  { id: "league", title: "League", width: "full", content: league },
  { id: "notices", title: "Recent errors and notices", width: "full", content: notices },
];

// `isCurrent` is whether the state is that of a live run, and has just been heard.
export function showPanels(state, isCurrent) {
  for (const { id, title, width, content } of PANELS) {
    if (!byId(id)) {
      const body = Object.assign(element("div", [], "scrolls"), { id });
      byId("panels").append(element("section", [element("h2", title), body], `card ${width}`));
    }
    fill(byId(id), content(state, isCurrent));
  }
}

function workers({ status }, isCurrent) {
  const rows = status.workers.toSorted((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
  const columns = [
    ["Worker", (worker) => worker.name, "name"],
    ["Task", (worker) => (status.phase === "ended" ? "done" : taskOf(worker)), "task"],
    ["Steps/s", (worker) => count(worker.steps_per_second), "number"],
    ["Lag", (worker) => count(worker.lag), "number"],
    ["Restarts", (worker) => count(worker.restarts), "number"],
    ["Host", (worker) => worker.host, "quiet"],
  ];
  const parts = [rows.length ? table(columns, rows) : element("p", "None is connected.", "quiet")];
  return isCurrent ? [...parts, element("p", `Waiting for ${status.waiting_for}`, "quiet footnote")] : parts;
}

function taskOf({ tasks, activity }) {
  return tasks.length ? [tasks.join("; "), element("span", ` · ${activity}`, "quiet")] : activity;
}

function timeShares({ status, time_shares }) {
  const bottleneck = element("p", status.bottleneck ?? "The bottleneck is not known yet.");
  return [bottleneck, ...Object.entries(time_shares).map(timeBar)];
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

// A row for each player, and in it the share of the points that it took from each opponent.
function league({ status: { league } }) {
  if (!league) return [];
  const share = (opponent) => (player) => {
    const { wins = 0, draws = 0, losses = 0 } = league.payoffs[player.name]?.[opponent.name] ?? {};
    const games = wins + draws + losses;
    if (!games) return "";
    const title = `${count(wins)} wins, ${count(draws)} draws, ${count(losses)} losses`;
    return Object.assign(element("span", `${Math.round((100 * (wins + draws / 2)) / games)}%`), { title });
  };
  const columns = [
    ["Player", (player) => player.name, "name"],
    ["Rating", (player) => count(player.rating), "number"],
    ["Games", (player) => count(player.games), "number"],
    ...[...league.opponents, ...league.members].map((opponent) => [opponent.name, share(opponent), "number"]),
  ];
  const note = "The share of points against each column. A member's games are those since the member before it.";
  const rows = [league.latest, ...league.members.toReversed(), ...league.opponents];
  return [table(columns, rows), element("p", note, "quiet footnote")];
}

function notices({ status }) {
  const items = status.notices.map(noticeItem).reverse();
  return [items.length ? element("ul", items) : element("p", "None.", "quiet")];
}

export function noticeItem({ time, text }) {
  if (time === null) return element("li", text);
  const date = new Date(1000 * time);
  const day = date.toDateString() === new Date().toDateString() ? {} : { dateStyle: "medium" };
  const when = date.toLocaleString("en", { ...day, timeStyle: "medium", hourCycle: "h23" });
  return element("li", [element("time", `${when} `, "quiet"), text]);
}
