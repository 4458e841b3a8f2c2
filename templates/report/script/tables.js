// Sorting and filtering, and a table's form on a phone.

const MANY_ROWS = 6;
const ROWS_A_PAGE = 25;
const NUMBER = /(<?(?:−|^-)?(?:∞|(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?(?:e[+−-]?\d+)?))/;
const collator = new Intl.Collator("en");
const phone = matchMedia("screen and (max-width: 44rem)");

// Text and numbers in turn, so that Q10 follows Q9 and 0.1 follows 0.05. Null if there is no value.
function sortKey(cell) {
  const { value: own, badge } = read(cell);
  const value = own || badge;
  if (cell.colSpan > 1 || !value || value.startsWith(MISSING)) return null;
  const plain = cell.matches(".n") ? value.replace(/^(about|at least|at most|≤) /, "") : value;
  return plain.split(NUMBER).map((part, place) => {
    if (place % 2 === 0) return part;
    const number = Number(part.replace(/[<,]/g, "").replaceAll("−", "-").replace("∞", "Infinity"));
    return part.startsWith("<") ? number * (1 - 1e-9) : number;
  });
}

function compare(first, second) {
  for (let place = 0; place < Math.min(first.length, second.length); place++) {
    const [a, b] = [first[place], second[place]];
    const order = place % 2 ? (a > b) - (a < b) : collator.compare(a, b);
    if (order) return order;
  }
  return first.length - second.length;
}

// Clicks go from ascending to descending, and then back to the page's own order.
function addSorting(table, rows, sorted) {
  const headings = headingsOf(table).map((above) => above.at(-1));
  headings.forEach((heading, column) => {
    if (heading.colSpan > 1 || !read(heading).value) return;
    const label = [...heading.childNodes].filter((node) => node.nodeName !== "SMALL");
    const button = element("button", { className: "sort" }, ...label);
    heading.prepend(button);
    button.onclick = () => {
      const state = heading.getAttribute("aria-sort");
      const sign = { ascending: -1, descending: 0 }[state] ?? 1;
      for (const each of headings) each.removeAttribute("aria-sort");
      const keyed = grid(rows).map((cells, y) => ({ row: rows[y], key: sortKey(cells[column]) }));
      if (sign) {
        heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
        keyed.sort((a, b) => (a.key && b.key ? sign * compare(a.key, b.key) : !a.key - !b.key));
      }
      const body = document.createDocumentFragment();
      for (const { row } of keyed) body.append(row);
      table.tBodies[0].append(body);
      sorted();
    };
  });
}

// A choice for each facet, among the values of the columns that have its name.
function facetsOf(table, rows) {
  const columns = new Map();
  headingsOf(table).forEach((above, x) => {
    const name = above.at(-1).dataset.facet;
    if (name) columns.set(name, [...(columns.get(name) ?? []), x]);
  });
  return [...columns].map(([name, places]) => {
    const valuesOf = (row) => places.map((x) => row.cells[x].firstChild?.textContent ?? MISSING);
    const values = [...new Set(rows.flatMap(valuesOf))].filter((value) => value !== MISSING);
    const options = values.sort(collator.compare).map((value) => new Option(value, value));
    const select = element("select", { name, ariaLabel: name }, new Option(`${name}: all`, ""), ...options);
    select.hidden = values.length < 2;
    return { select, keeps: (row) => !select.value || valuesOf(row).includes(select.value) };
  });
}

// Gives the function that applies the filter.
function addFilter(holder, table, rows) {
  const page = holder.matches(".paged") ? ROWS_A_PAGE : Infinity;
  const facets = facetsOf(table, rows);
  const count = element("output");
  const more = element("button", { className: "more", hidden: true }, "Show more");
  const box = element("input", { type: "search", placeholder: "Filter rows" });
  box.ariaLabel = `Filter the rows of ${holder.dataset.name}`;
  const texts = new Map();
  const textOf = (row) =>
    texts.get(row) ??
    texts.set(row, [...row.cells].flatMap((cell) => Object.values(read(cell))).join(" ").toLowerCase()).get(row);
  let most = page;
  const apply = () => {
    const words = box.value.toLowerCase().split(/\s+/).filter(Boolean);
    let kept = 0;
    for (const row of table.querySelectorAll("tbody > tr")) {
      const keep = facets.every(({ keeps }) => keeps(row)) && words.every((word) => textOf(row).includes(word));
      row.hidden = !keep || ++kept > most;
    }
    const [some, all] = [kept, rows.length].map((n) => n.toLocaleString("en"));
    count.value = kept < rows.length ? `${some} of ${all} rows` : kept > most ? `${all} rows` : "";
    more.hidden = kept <= most;
    if (holder.matches(".boxed")) holder.scrollTop = 0;
  };
  const bar = element("p", { className: "tools filter" }, box, ...facets.map(({ select }) => select), count);
  bar.oninput = () => ((most = page), apply());
  more.onclick = () => ((most *= 4), apply());
  holder.before(bar);
  if (page < Infinity) {
    holder.nextElementSibling.prepend(more);
    apply();
  }
  return apply;
}

// Sets the filter of a table to some facets' values, and clears the rest of it.
function choose(holder, wanted) {
  const bar = holder.previousElementSibling;
  if (!bar?.matches(".filter")) return;
  for (const field of bar.querySelectorAll("input, select")) field.value = wanted[field.name] ?? "";
  bar.oninput();
}

// A table too wide for a phone becomes a list, with each value under its heading.
function stack(holder) {
  const table = holder.querySelector("table");
  const labels = headingsOf(table).map((above) => nameOf(above.flatMap((cell) => Object.values(read(cell)))));
  for (const cells of grid([...table.querySelectorAll("tbody > tr")])) {
    cells.forEach((cell, x) => {
      if (x && cell.colSpan === 1 && !cell.matches(".bar")) cell.dataset.label = labels[x];
    });
  }
  holder.classList.add("stacked");
}

const lastWidths = new WeakMap();

// All are measured before any is stacked, since each change would lay the page out again.
function fit(holders) {
  for (const holder of holders) holder.classList.remove("stacked");
  holders.filter((holder) => holder.scrollWidth > holder.clientWidth + 1).forEach(stack);
}

const widths = new ResizeObserver((changes) => {
  const changed = changes.filter(({ target, contentRect }) => lastWidths.get(target) !== contentRect.width);
  for (const { target, contentRect } of changed) lastWidths.set(target, contentRect.width);
  if (phone.matches) requestAnimationFrame(() => fit(changed.map(({ target }) => target)));
});

function startTable(holder) {
  const table = holder.querySelector("table");
  const rows = [...table.querySelectorAll("tbody > tr")];
  const csv = () => URL.createObjectURL(new Blob([toCsv(holder, rows)], { type: "text/csv" }));
  const tools = element("p", { className: "tools" }, downloader(holder.dataset.name, "CSV", csv));
  holder.after(tools);
  if (!("ordered" in holder.dataset) && rows.length >= MANY_ROWS) {
    addSorting(table, rows, addFilter(holder, table, rows));
  }
  holder.classList.add("started");
  holder.tabIndex = -1; // A browser would stop at anything that scrolls.
  oneStop([holder, tools], "button, a, tr[data-point]");
  if (!holder.matches(".grid")) widths.observe(holder);
}
