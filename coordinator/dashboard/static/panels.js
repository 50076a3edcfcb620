// The cards above and below the charts. To add one, list it here: `content` gives its elements, and without any it is hidden.

import { byId, count, element, fill, score, table } from "./dom.js";

const FEW_GAMES = 30; // under which a share's 95% interval can be wider than 18 points each way
const PANELS = [
  { id: "policy", title: "Trained policy", width: "wide", content: policy, place: "results" },
  { id: "episodes", title: "Episodes", width: "narrow", content: episodes, place: "results" },
  { id: "workers", title: "Workers", width: "wide", content: workers },
  { id: "roles", title: "Where the time goes", width: "narrow", content: timeShares },
  { id: "league", title: "League", width: "full", content: league },
  { id: "notices", title: "Recent errors and notices", width: "full", content: notices },
];

// `isCurrent` is whether the state is that of a live run, and has just been heard.
export function showPanels(state, isCurrent) {
  for (const { id, title, width, content, place = "panels" } of PANELS) {
    if (!byId(id)) {
      const body = Object.assign(element("div", [], "scrolls"), { id });
      byId(place).append(element("section", [element("h2", title), body], `card ${width}`));
    }
    fill(byId(id), content(state, isCurrent));
  }
}

function policy({ policy, status }) {
  if (!policy) return [element("p", status.phase === "ended" ? "None was written." : "None is written yet.", "quiet")];
  const line = (text) => element("li", element("code", text));
  const commands = element("ul", policy.commands.map(line), "commands");
  return [element("p", policy.about), element("p", element("code", policy.path, "quiet")), commands];
}

// How the training episodes ended, and each mean cost against its limit.
function episodes({ status }) {
  const total = Object.values(status.episode_ends).reduce((sum, each) => sum + each, 0);
  const ends = Object.entries(status.episode_ends).map(([end, each]) => [end, each / total, count(each)]);
  const cost = (which) => ([, each]) => {
    if (!each[which]) return "–";
    const { mean, is_over } = each[which];
    const made = element("span", score(mean) + (!is_over ? "" : mean > each.limit ? ", over" : ", but failed"), "pill");
    made.dataset.tone = is_over ? "bad" : "good";
    return made;
  };
  const columns = [
    ["Cost", ([key]) => key, "name"],
    ["Limit", ([, each]) => score(each.limit), "number"],
    ["Last evaluation", cost("last"), "number"],
    ["Best policy", cost("best"), "number"],
  ];
  const costs = Object.entries(status.costs);
  return [...(total ? [bar("in training", ends)] : []), ...(costs.length ? [table(columns, costs)] : [])];
}

function workers({ status, restarts }, isCurrent) {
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
  const notes = [isCurrent && `Waiting for ${status.waiting_for}`, restarts].filter(Boolean);
  return [...parts, ...notes.map((note) => element("p", note, "quiet footnote"))];
}

function taskOf({ tasks, activity }) {
  return tasks.length ? [tasks.join("; "), element("span", ` · ${activity}`, "quiet")] : activity;
}

function timeShares({ status, time_shares }) {
  const bottleneck = element("p", status.bottleneck ?? "The bottleneck is not known yet.");
  const parts = (shares) => Object.entries(shares).filter(([, share]) => share >= 0.005);
  return [bottleneck, ...Object.entries(time_shares).map(([role, shares]) => bar(role, parts(shares)))];
}

// Each part is [name, share, text], and its text is by default the share.
function bar(title, parts) {
  const [whole, legend] = [element("div", [], "bar"), element("p", [element("b", title)], "legend")];
  for (const [name, share, text = percent(share)] of parts.filter(([, share]) => share)) {
    const [part, entry] = [element("span"), element("span", `${name} ${text}`)];
    part.dataset.color = entry.dataset.color = name;
    part.style.flexGrow = Math.ceil(100 * share);
    whole.append(part);
    legend.append(entry);
  }
  return element("div", [legend, whole], "shares");
}

const percent = (share) => `${Math.round(100 * share)}%`;

// A row for each player, and in it the share of the points that it took from each opponent.
function league({ status: { league, env_steps } }) {
  if (!league) return [];
  const games = (records) => records.reduce((sum, each) => sum + (each ? each.wins + each.draws + each.losses : 0), 0);
  const inRow = (player) => games(Object.values(league.payoffs[player.name] ?? {}));
  const inColumn = (player) => games(Object.values(league.payoffs).map((row) => row[player.name]));
  const judged = (text, played) => (played < FEW_GAMES ? element("span", `${text}?`, "unsure") : text);
  const share = (opponent) => (player) => {
    const record = league.payoffs[player.name]?.[opponent.name];
    const played = games([record]);
    if (!played) return "";
    const title = `${count(record.wins)} wins, ${count(record.draws)} draws, ${count(record.losses)} losses`;
    const points = judged(percent((record.wins + record.draws / 2) / played), played);
    return Object.assign(element("span", [points, element("small", count(played), "quiet")]), { title });
  };
  const rating = (player) => judged(count(player.rating), inRow(player) + inColumn(player));
  const columns = [
    ["Player", (player) => player.name, "name"],
    ["Env steps", (player) => count(player.env_steps ?? (player === league.latest ? env_steps : null)), "number"],
    ["Rating", (player) => (player.rating === null ? "–" : rating(player)), "number"],
    ["Games", (player) => count(inRow(player) + inColumn(player)), "number"],
    ...[...league.opponents, ...league.members].map((opponent) => [opponent.name, share(opponent), "number"]),
  ];
  const note = `A cell has the share of the points that the row took from the column in training, and their games under it.
    Games adds up a player's row and its column. A ? marks a figure that rests on under ${FEW_GAMES} games.`;
  const rows = [league.latest, ...league.members.toReversed(), ...league.opponents];
  return [element("div", table(columns, rows), "payoffs"), element("p", note, "quiet footnote")];
}

// The table scrolls in a box of its own, so its headings would leave the window along with the top of that box.
addEventListener("scroll", () => {
  const box = byId("league");
  box?.style.setProperty("--above-window", `${Math.max(0, -box.getBoundingClientRect().top)}px`);
});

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
