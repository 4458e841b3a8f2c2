// The page's script is these files in turn. It works from what the page holds, so it can show
// nothing that the page masks. Without it the page still reads, and is only static.

const MISSING = "–";

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// A cell's value, and apart from it the small print beneath and any badges.
function read(cell) {
  const parts = { value: "", note: "", badge: "" };
  for (const node of cell.childNodes) {
    if (node.classList?.contains("shown")) continue;
    if (["SMALL", "DIV"].includes(node.nodeName)) parts.note += ` ${node.textContent}`;
    else if (node.classList?.contains("badge")) parts.badge += ` ${node.textContent}`;
    else parts.value += node.textContent;
  }
  for (const key in parts) parts[key] = parts[key].replace(/\s+/g, " ").trim();
  parts.value = cell.dataset.value ?? parts.value;
  return parts;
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

// For each column, the headings above it from the top down.
function headingsOf(table) {
  const rows = grid([...table.tHead.rows]);
  return rows[0].map((_, x) => [...new Set(rows.map((cells) => cells[x]))]);
}

// A column's name, from the parts of its headings.
function nameOf(parts) {
  return parts.filter(Boolean).join(", ").replaceAll(", (", " (");
}

// The text of gzip in base 64.
function unpack(packed) {
  const bytes = Uint8Array.from(atob(packed), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}
