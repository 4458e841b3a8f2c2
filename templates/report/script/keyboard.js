// Tab stops at each table, list and figure once, and the arrow keys move within it.

const STEPS = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 };

// Where a key leads from a place in a list, or null if it is not a key for that.
function stepTo(event, place, length) {
  if (event.altKey || event.ctrlKey || event.metaKey) return null;
  const wanted = { Home: 0, End: length - 1 }[event.key] ?? place + STEPS[event.key];
  if (Number.isNaN(wanted)) return null;
  event.preventDefault();
  return Math.max(0, Math.min(wanted, length - 1));
}

// The first item is the stop, so it must be one that no filter hides.
function oneStop(holders, selector) {
  const items = () => holders.flatMap((holder) => [...holder.querySelectorAll(selector)]);
  items().forEach((item, place) => (item.tabIndex = place ? -1 : 0));
  const move = (event) => {
    const shown = items().filter((item) => !item.closest("[hidden]") && item.checkVisibility());
    const from = shown.indexOf(event.target);
    const to = from < 0 ? null : stepTo(event, from, shown.length);
    if (to === null) return;
    const vertical = ["ArrowUp", "ArrowDown"].includes(event.key);
    const onward = to > from ? shown.slice(to) : shown.slice(0, to + 1).reverse();
    ((vertical && inNextRow(event.target, onward)) || shown[to]).focus();
  };
  for (const holder of holders) holder.addEventListener("keydown", move);
}

// In the same column if it has an item there.
function inNextRow(from, onward) {
  const rowOf = (item) => item.closest("tr") ?? item;
  const columnOf = (item) => item.closest("td, th")?.cellIndex;
  const next = onward.find((item) => rowOf(item) !== rowOf(from));
  const own = onward.filter((item) => next && rowOf(item) === rowOf(next));
  return own.find((item) => columnOf(item) === columnOf(from)) ?? next;
}
