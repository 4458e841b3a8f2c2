// Sorting, filtering and downloads. All work from what the page shows, so a download can hold
// nothing that the page masks. Without this script the page is complete, and only static.

const FILTER_FROM_ROWS = 6;
const MISSING = "–";
const NUMBER = /(<?(?:−|^-)?(?:∞|(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?(?:e[+−-]?\d+)?))/;
const PLAIN_NUMBER = /^-?\d+(\.\d+)?(e[+-]?\d+)?%?$/;
const FORMULA = /^[=+\-@]/;
const collator = new Intl.Collator("en");

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// A cell's value, and apart from it the small print beneath.
function read(cell) {
  const parts = { value: "", note: "" };
  for (const node of cell.childNodes) {
    if (["SMALL", "DIV"].includes(node.nodeName)) parts.note += ` ${node.textContent}`;
    else parts.value += node.textContent;
  }
  const tidy = (text) => text.replace(/\s+/g, " ").trim();
  return { value: tidy(parts.value), note: tidy(parts.note) };
}

// The cell at each row and column, where some span several.
function grid(rows) {
  const cells = rows.map(() => []);
  rows.forEach((row, y) => {
    let x = 0;
    for (const cell of row.cells) {
      while (cells[y][x]) x++;
      for (const line of cells.slice(y, y + cell.rowSpan)) {
        for (let across = 0; across < cell.colSpan; across++) line[x + across] = cell;
      }
    }
  });
  return cells;
}

// Text and numbers in turn, so that Q10 follows Q9 and 0.1 follows 0.05. Null if there is no value.
function sortKey(cell) {
  const { value } = read(cell);
  if (cell.colSpan > 1 || !value || value.startsWith(MISSING)) return null;
  return value.split(NUMBER).map((part, place) => {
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
function addSorting(table, rows) {
  const headings = grid([...table.tHead.rows]).at(-1);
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
      table.tBodies[0].append(...keyed.map(({ row }) => row));
    };
  });
}

function addFilter(holder, rows) {
  const count = element("output");
  const box = element("input", { type: "search", placeholder: "Filter rows" });
  box.setAttribute("aria-label", `Filter the rows of ${holder.dataset.name}`);
  box.oninput = () => {
    const words = box.value.toLowerCase().split(/\s+/).filter(Boolean);
    for (const row of rows) {
      const text = [...row.cells].flatMap((cell) => Object.values(read(cell))).join(" ");
      row.hidden = !words.every((word) => text.toLowerCase().includes(word));
    }
    const shown = rows.filter((row) => !row.hidden).length;
    count.value = words.length ? `${shown} of ${rows.length} rows` : "";
  };
  holder.before(element("p", { className: "tools filter" }, box, count));
}

// The CSV fields of a cell, by what each adds to its column's heading. An interval or a pair is
// split into numbers, since a spreadsheet would take "3 / 12" for a date.
function fields(cell) {
  const { value, note } = read(cell);
  const noted = note ? { " (note)": asText(note) } : {};
  if (!cell.matches(".n")) return { "": asText(value), ...noted };
  const spelt = value
    .replace(/^at least (\S+)$/, `${MISSING} ($1 to ∞)`)
    .replace(/^at most (\S+)$/, `${MISSING} (0 to $1)`);
  const [, estimate, lower, upper] = spelt.match(/^(\S+) \((\S+) to (\S+)\)$/) ?? [];
  const [, first, second] = value.match(/^(\S+) \/ (\S+)$/) ?? [];
  const parts = estimate
    ? { "": estimate, " (lower)": lower, " (upper)": upper }
    : first
      ? { "": first, " (second)": second }
      : { "": value };
  for (const key in parts) parts[key] = asNumber(parts[key]);
  return { ...parts, ...noted };
}

function asNumber(text) {
  const plain = text.replaceAll(",", "").replaceAll("−", "-");
  if (PLAIN_NUMBER.test(plain)) return plain;
  return text === "∞" ? "Inf" : asText(text);
}

function asText(text) {
  return text === MISSING ? "" : FORMULA.test(text) ? `'${text}` : text;
}

// Every row, whatever the filter shows.
function toCsv(table, rows) {
  const headings = grid([...(table.tHead?.rows ?? [])]);
  const body = grid(rows).map((cells) =>
    cells.map((cell, x) => (cell === cells[x - 1] ? {} : fields(cell))),
  );
  const columns = (headings[0] ?? body[0]).flatMap((_, x) => {
    const over = [...new Set(headings.map((cells) => cells[x]))];
    const name = over.flatMap((cell) => Object.values(read(cell))).filter(Boolean).join(", ");
    const present = (part) => !part || body.some((cells) => part in (cells[x] ?? {}));
    const parts = ["", " (second)", " (lower)", " (upper)", " (note)"].filter(present);
    return parts.map((part) => [asText(name + part), ...body.map((cells) => cells[x]?.[part] ?? "")]);
  });
  const quoted = (text) => (/[",;]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text);
  const lines = columns[0].map((_, y) => columns.map((column) => quoted(column[y])).join(","));
  return `\ufeff${lines.join("\r\n")}\r\n`; // The mark tells Excel that this is UTF-8.
}

function downloader(name, format, address) {
  const file = name.replace(/[^\p{L}\p{N}_]+/gu, "-").replace(/^-/, "").slice(-100);
  const button = element("button", { className: "download" }, format);
  button.setAttribute("aria-label", `Download ${name} as ${format}`);
  button.onclick = () =>
    element("a", { href: address(), download: `${file}.${format.toLowerCase()}` }).click();
  return button;
}

for (const holder of document.querySelectorAll(".scroll")) {
  const table = holder.querySelector("table");
  const rows = [...table.tBodies].flatMap((body) => [...body.rows]);
  if (!("ordered" in holder.dataset)) {
    if (rows.length > 1) addSorting(table, rows);
    if (rows.length >= FILTER_FROM_ROWS) addFilter(holder, rows);
  }
  const csv = () => URL.createObjectURL(new Blob([toCsv(table, rows)], { type: "text/csv" }));
  holder.after(element("p", { className: "tools" }, downloader(holder.dataset.name, "CSV", csv)));
}

for (const figure of document.querySelectorAll("figure")) {
  const svg = () => figure.querySelector("img").src;
  figure.querySelector("figcaption > p").append(" ", downloader(figure.dataset.name, "SVG", svg));
}
