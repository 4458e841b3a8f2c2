// Starts every part, and unpacks those that a long report keeps until they are asked for.

function start(part) {
  for (const holder of part.querySelectorAll(".scroll")) {
    startTable(holder);
    if (holder.querySelector("tr[data-point]")) startRows(holder);
  }
  part.querySelectorAll("figure").forEach(startFigure);
  part.querySelectorAll("a.packed").forEach(startPackedDownload);
}

const unpacking = new WeakMap();

function unpacked(details) {
  const part = details.querySelector(":scope > [data-packed]");
  if (part && !unpacking.has(part)) {
    const fill = (markup) => ((part.innerHTML = markup), start(part));
    unpacking.set(part, unpack(part.dataset.packed).text().then(fill));
  }
  return unpacking.get(part);
}

// Opens whatever holds the link's target. With data-to, it goes on to a place in a packed part.
async function follow(link) {
  const target = document.getElementById(link.hash.slice(1));
  for (let details = target; (details = details?.closest("details")); details = details.parentNode) {
    details.open = true;
  }
  if (link.dataset.choose) choose(target.querySelector(".scroll"), JSON.parse(link.dataset.choose));
  if (link.dataset.to) {
    await unpacked(target);
    location.replace(new URL(`#${link.dataset.to}`, link.href));
  }
}

start(document);
for (const list of document.querySelectorAll("nav li > ul")) oneStop([list], "a");
for (const list of document.querySelectorAll(".comparisons")) oneStop([list], ":scope > details > summary");
document.addEventListener("toggle", ({ target }) => target.open && unpacked(target), true);
document.addEventListener("click", ({ target }) => {
  const link = target.closest('a[href^="#"]');
  if (link) follow(link);
});
