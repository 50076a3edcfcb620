// Decides which metrics share a chart, and where on the page each chart goes.

const COLORS = ["first", "second", "third", "fourth", "fifth", "sixth"];
const END_COLORS = { terminated: "first", truncated: "third", failed: "bad" };
const RETURNS = ["episode_return", "eval_return"];
const TRAINING = { label: "training", color: "first" };
const EVALUATION = { label: "evaluation", color: "second" };
// A chart that no rule of `placeOf` takes goes to the first place whose pattern its title matches.
const PLACES = [
  { id: "env-charts", pattern: /^controls\/|^league\/(rating|points)$|^eval_(wins|losses)$/ },
  { id: "loss-charts", pattern: /loss/ },
  { id: "other-charts", pattern: /^/ },
];

// Returns the charts by a key. Each is { place, title, lines, limit }, and each line is { name, label, color, dash }.
export function arrange({ metrics, status }) {
  const names = Object.keys(metrics);
  const scored = names.flatMap((name) => name.match(/^(?:episode|eval)_return\/(.*)/s)?.[1] ?? []);
  const groups = status.groups.length ? status.groups : [...new Set(scored)]; // an older run's status has none
  const curves = names.filter((name) => !RETURNS.includes(name));
  const charts = new Map();
  for (const name of [...RETURNS, ...curves]) {
    const [place, title, line, limit] = placeOf(name, groups, status);
    const key = `${place} ${title}`;
    if (!charts.has(key)) charts.set(key, { place, title, lines: [], limit });
    const { lines } = charts.get(key);
    lines.push({ name, ...nth(lines.length), ...line });
  }
  return charts;
}

// Returns a metric's place, its chart's title, how its line looks, and the limit that the chart shows.
function placeOf(name, groups, { costs, episode_ends }) {
  const isEvaluation = name.startsWith("eval_");
  const phase = isEvaluation ? EVALUATION : TRAINING;
  const [, kind, key] = name.match(/^(?:eval_|episode_)?([^/]*)\/?(.*)$/s);
  if (RETURNS.includes(name)) return ["headline-charts", "Return", phase];
  if (key && (kind === "info" || kind === "final")) return ["info-charts", `${kind}/${key}`, phase];
  if (kind === "cost" && Object.hasOwn(costs, key)) return ["env-charts", `cost/${key}`, phase, costs[key].limit];
  if (kind === "multiplier" && key) return ["env-charts", name];
  if (kind === "against" && key) return ["env-charts", "Return against each opponent", { label: key }];
  if (kind === "end" && Object.hasOwn(END_COLORS, key)) {
    const isMixed = Object.values(episode_ends).filter(Boolean).length > 1;
    const place = isMixed && !isEvaluation ? "loss-charts" : "other-charts";
    return [place, `How ${phase.label} episodes end`, { label: key, color: END_COLORS[key] }];
  }
  const group = kind !== "controls" && groups.find((group) => name.endsWith(`/${group}`));
  const title = group ? name.slice(0, -group.length - 1) : name;
  const line = group ? { label: group, ...nth(groups.indexOf(group)) } : { color: phase.color };
  if (group && kind === "return") return [groups.length > 1 ? "env-charts" : "other-charts", `${title} by group`, line];
  return [PLACES.find(({ pattern }) => pattern.test(title)).id, title, line];
}

function nth(index) {
  return { color: COLORS[index % COLORS.length], dash: index < COLORS.length ? "solid" : "dot" };
}
