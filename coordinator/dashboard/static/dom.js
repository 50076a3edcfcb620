// Builds parts of the page. All text enters it as text nodes.

export const byId = (id) => document.getElementById(id);

export function element(tag, content = [], className = "") {
  const made = Object.assign(document.createElement(tag), className && { className });
  made.append(...[content].flat());
  return made;
}

export function pair(term, value) {
  return element("div", [element("dt", term), element("dd", value)]);
}

// `columns` has a [title, cellOf, className] for each. A cell has its title too, for a narrow screen.
export function table(columns, rows) {
  const cell = (row, [title, cellOf, className]) => {
    const made = element("td", cellOf(row), className);
    made.dataset.title = title;
    return made;
  };
  const head = element("tr", columns.map(([title, , className]) => element("th", title, className)));
  const body = rows.map((row) => element("tr", columns.map((column) => cell(row, column))));
  return element("table", [element("thead", head), element("tbody", body)]);
}

// What has not changed is left alone, so that a selection in it survives. What has changed keeps its scroll position.
// A parent without children is hidden.
export function fill(parent, children) {
  const old = parent.children;
  parent.hidden = !children.length;
  if (old.length !== children.length || children.some((child, index) => !child.isEqualNode(old[index]))) {
    const places = [...old].map((child) => [child.scrollLeft, child.scrollTop]);
    parent.replaceChildren(...children);
    places.forEach(([left, top], index) => (left || top) && children[index]?.scrollTo(left, top));
  }
}

export function showText(id, text) {
  byId(id).hidden = !text;
  if (byId(id).textContent !== (text ?? "")) byId(id).textContent = text;
}

export function count(value) {
  return value === null ? "–" : Math.abs(value) < 10 ? score(value) : Math.round(value).toLocaleString("en");
}

export function score(value) {
  const digits = Math.abs(value) >= 10 ? { maximumFractionDigits: 1 } : { maximumSignificantDigits: 3 };
  return value === null ? "–" : value.toLocaleString("en", digits);
}
