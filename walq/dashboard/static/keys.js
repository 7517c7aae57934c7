// Keyboard shortcuts. base.html lists them.

const click = (selector, within = document) => within?.querySelector(selector)?.click();
const currentRow = () => document.activeElement.closest("tbody tr");
let going = false;

function step(by) {
  const rows = [...document.querySelectorAll("main tbody tr:has(a)")];
  rows[Math.max(rows.indexOf(currentRow()) + by, 0)]?.querySelector("a").focus();
}

const SHORTCUTS = {
  "/": () => document.getElementById("search").focus(),
  "?": () => document.getElementById("keys").togglePopover(),
  "[": () => click("[rel=prev]"),
  "]": () => click("[rel=next]"),
  g: () => (going = true),
  j: () => step(1),
  k: () => step(-1),
  p: () => click("#live"),
  x: () => click("[type=checkbox]", currentRow()),
};

document.addEventListener("keydown", (event) => {
  const typing = event.target.matches("input:not([type=checkbox])");
  if (event.key === "Escape" && !event.target.closest("dialog")) event.target.blur();
  if (typing || event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
  if (going) {
    going = false;
    click(`[data-go="${CSS.escape(event.key)}"]`);
  } else if (Object.hasOwn(SHORTCUTS, event.key)) {
    event.preventDefault();
    SHORTCUTS[event.key]();
  }
});
