// A figure's points name themselves, and a point and its row in a table light each other.

const REACH = 14; // pixels from the pointer to a point
const pointLists = new WeakMap();
let pinned = null; // the row that was last clicked, which stays lit

function pointsOf(picture) {
  if (!pointLists.has(picture)) {
    const listed = JSON.parse(picture.querySelector("img").dataset.points);
    pointLists.set(picture, listed.map(([x, y, text, key]) => ({ x, y, text, key })));
  }
  return pointLists.get(picture);
}

// Rings some points, and names the last of them.
function light(picture, points) {
  for (const ring of picture.querySelectorAll(".ring")) ring.remove();
  const place = (mark, { x, y }) => (mark.style.cssText = `--x: ${x}%; --y: ${y}%`);
  for (const point of points) place(picture.appendChild(element("span", { className: "ring" })), point);
  const [tip, named] = [picture.querySelector(".tip"), points.at(-1)];
  tip.textContent = named?.text ?? "";
  if (named) place(tip, named);
  tip.classList.toggle("under", named?.y < 35);
}

function inScopeOf(member, selector) {
  const { scope } = member.closest("[data-scope]").dataset;
  return [...document.querySelectorAll(`[data-scope="${scope}"] ${selector}`)];
}

// Lights a key's row and its points in every figure of the same part of the page.
function lightKey(member, key) {
  for (const row of inScopeOf(member, "tr[data-point]")) row.classList.toggle("lit", row.dataset.point === key);
  for (const picture of inScopeOf(member, ".picture[tabindex]")) {
    light(picture, key ? pointsOf(picture).filter((point) => point.key === key) : []);
  }
}

function rest(member) {
  lightKey(member, inScopeOf(member, "tr[data-point]").includes(pinned) ? pinned.dataset.point : null);
}

function startRows(holder) {
  const rowOf = (event) => event.target.closest("tr[data-point]");
  const follow = (event) => (rowOf(event) ? lightKey(holder, rowOf(event).dataset.point) : rest(holder));
  holder.addEventListener("pointerover", follow);
  holder.addEventListener("focusin", follow);
  holder.addEventListener("pointerleave", () => rest(holder));
  holder.addEventListener("focusout", () => rest(holder));
  holder.addEventListener("click", (event) => (pinned = rowOf(event) === pinned ? null : rowOf(event)));
}

function startPoints(picture, name) {
  Object.assign(picture, { tabIndex: 0, role: "group", ariaLabel: `Points of ${name}. Use the arrow keys.` });
  picture.append(element("span", { className: "tip", role: "status" }));
  let current = 0;
  const show = (point) => {
    if (!point) return rest(picture);
    current = pointsOf(picture).indexOf(point);
    lightKey(picture, point.key);
    light(picture, [point]);
    const row = inScopeOf(picture, "tr.lit")[0];
    const box = row?.closest(".boxed");
    if (box) box.scrollTop += row.getBoundingClientRect().top - box.getBoundingClientRect().top - box.clientHeight / 2;
  };
  const nearest = (event) => {
    const { left, top, width, height } = picture.getBoundingClientRect();
    const distance = ({ x, y }) =>
      Math.hypot(left + (x * width) / 100 - event.clientX, top + (y * height) / 100 - event.clientY);
    const best = pointsOf(picture).reduce((a, b) => (distance(b) < distance(a) ? b : a));
    return distance(best) <= REACH ? best : null;
  };
  picture.onpointermove = picture.onclick = (event) => show(nearest(event));
  picture.onpointerleave = picture.onblur = () => rest(picture);
  picture.onfocus = () => picture.matches(":focus-visible") && show(pointsOf(picture)[current]);
  picture.onkeydown = (event) => {
    if (event.key === "Escape") return rest(picture);
    const to = stepTo(event, current, pointsOf(picture).length);
    if (to !== null) show(pointsOf(picture)[to]);
  };
}

function startFigure(figure) {
  const image = figure.querySelector("img");
  figure.querySelector("figcaption > p").append(" ", downloader(figure.dataset.name, "SVG", () => image.src));
  figure.querySelector(".pan").tabIndex = -1;
  if (image.dataset.points !== "[]") startPoints(image.parentNode, figure.dataset.name);
}
