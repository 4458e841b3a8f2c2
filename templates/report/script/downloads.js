// A table as a CSV file that stands alone: it says what it is about, and has only numbers in the
// columns of numbers.

const FORMULA = /^[=+\-@]/;
const QUANTITY = /^(<|>|≤ |≥ |about )?(-?(?:∞|\d[\d,]*(?:\.\d+)?(?:e[+-]?\d+)?))(%| [a-z-]+)?$/;
const LIMITS = { "<": "below", ">": "above", "≤ ": "at most", "≥ ": "at least" };

function asText(text) {
  return text === MISSING ? "" : FORMULA.test(text) ? `'${text}` : text;
}

// What the two figures of "3 / 12" or "3 (12)" are called, going by the heading.
function halvesOf(heading) {
  const { value, note } = read(heading);
  const pair = (heading.dataset.parts ?? note).split(" / ");
  const bracket = `${value} ${note}`.match(/\(([^()]+)\)\s*$/)?.[1];
  return { pair: pair.length === 2 ? pair : null, bracket: bracket ?? "in brackets" };
}

// The numbers of a text, each under what it adds to its column's name. Null if it is not numbers.
function numbersIn(text, { pair, bracket }) {
  const spelt = text
    .replaceAll("−", "-")
    .replace(/^at least (\S+)$/, `$1 to ∞`)
    .replace(/^at most (\S+)$/, `0 to $1`);
  const forms = [
    [/^(.+) \((.+) to (.+)\)$/, ["", "lower", "upper"]],
    [/^(.+) to (.+)$/, ["lower", "upper"]],
    [/^(.+) \/ (.+)$/, pair ?? ["", "other"]],
    [/^(.+) of (.+)$/, ["", "out of"]],
    [/^(.+) \((.+)\)$/, ["", bracket]],
    [/^(.+)$/, [pair?.[0] ?? ""]],
  ];
  for (const [form, parts] of forms) {
    const pieces = spelt.match(form)?.slice(1).map((piece) => (piece === MISSING ? [] : piece.match(QUANTITY)));
    if (!pieces?.every(Boolean)) continue;
    return pieces.flatMap(([, sign, number, unit = ""], place) => {
      if (!number) return [];
      const part = [parts[place], LIMITS[sign]].filter(Boolean).join(", ");
      const text = number.replaceAll(",", "").replace("∞", "Inf");
      return [{ part, text, unit: unit.trim(), approximate: sign === "about " }];
    });
  }
  return null;
}

function fieldsOf(cell, heading) {
  const { value, note, badge } = read(cell);
  const worded = (part, ...texts) => {
    const text = asText(texts.filter(Boolean).join(" "));
    return text ? [{ part, text, unit: "" }] : [];
  };
  if (!heading.matches(".n, .figures")) return [...worded("", badge, value), ...worded("note", note)];
  const numbers = value ? numbersIn(value, halvesOf(heading)) : [];
  const words = numbers ? numbers.some((each) => each.approximate) && "approximate" : value;
  return [...(numbers ?? []), ...worded("status", badge), ...worded("note", words, note)];
}

// The file's columns for one of the table's. A unit that they all share goes into the name.
function columnsOf(above, cells) {
  const heading = above.at(-1);
  const name = nameOf(above.map(read).flatMap(({ value, note }) => [value, note.includes(" / ") ? "" : note]));
  const fields = cells.map((cell) => (cell ? fieldsOf(cell, heading) : []));
  const rank = (part) => ["", "status", "note"].indexOf(part) || -2;
  const parts = [...new Set(fields.flat().map(({ part }) => part))].sort((a, b) => rank(a) - rank(b));
  if (!parts.length) return heading.colSpan > 1 ? [] : [[asText(name), ...cells.map(() => "")]];
  return parts.flatMap((part) => {
    const own = fields.map((each) => each.find((field) => field.part === part));
    const units = [...new Set(own.filter(Boolean).map(({ unit }) => unit))];
    const column = (more, key) => {
      const added = [part, more].filter(Boolean).join(", ");
      return [asText(added ? `${name} (${added})` : name), ...own.map((field) => field?.[key] ?? "")];
    };
    return units[1] === undefined ? [column(units[0], "text")] : [column("", "text"), column("unit", "unit")];
  });
}

// Every row, whatever the filter shows.
function toCsv(holder, everyRow) {
  const rows = everyRow.filter((row) => !row.matches(".aside"));
  const [headings, body] = [headingsOf(holder.querySelector("table")), grid(rows)];
  // A sentence across some columns of numbers belongs to none of them.
  const isRemark = (cell, x) => cell?.colSpan > 1 && x > 0;
  const own = headings.flatMap((above, x) =>
    above.at(-1).matches(".bar") ? [] : columnsOf(above, body.map((cells) => !isRemark(cells[x], x) && cells[x])),
  );
  const remarks = body.map((cells) => cells.find((cell, x) => isRemark(cell, x) && cell !== cells[0]));
  if (remarks.some(Boolean)) {
    own.push(["Remark", ...remarks.map((cell) => asText(cell ? Object.values(read(cell)).join(" ").trim() : ""))]);
  }
  const shared = { Report: document.body.dataset.title, ...JSON.parse(holder.dataset.about) };
  const facts = rows.map((row) => ({ ...shared, ...JSON.parse(row.dataset.about ?? "{}") }));
  // The table may have a fact already. A column of numbers called "Target" is not its name.
  const twin = (name) => headings.find((above) => above.length === 1 && read(above[0]).value === name)?.[0];
  const leading = [...new Set([shared, ...facts].flatMap(Object.keys))]
    .filter((name) => twin(name)?.matches(".n") ?? true)
    .map((name) => [asText(twin(name) ? `${name} (name)` : name), ...facts.map((each) => asText(String(each[name] ?? "")))]);
  const columns = [...leading, ...own];
  const quoted = (text) => (/[",;\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text);
  const lines = columns[0].map((_, y) => columns.map((column) => quoted(column[y])).join(","));
  return `\ufeff${lines.join("\r\n")}\r\n`; // The mark tells Excel that this is UTF-8.
}

function save(address, file) {
  element("a", { href: address, download: file }).click();
}

function downloader(name, format, address) {
  const file = name.replace(/[^\p{L}\p{N}_]+/gu, "-").replace(/^-/, "").slice(-100);
  const button = element("button", { className: "download" }, format);
  button.ariaLabel = `Download ${name} as ${format}`;
  button.onclick = () => save(address(), `${file}.${format.toLowerCase()}`);
  return button;
}

function startPackedDownload(link) {
  link.onclick = async (event) => {
    event.preventDefault();
    const content = await unpack(link.getAttribute("href").split(",")[1]).blob();
    save(URL.createObjectURL(content.slice(0, content.size, "text/csv")), link.download.replace(/\.gz$/, ""));
  };
}
