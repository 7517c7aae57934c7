// Fetches the page again every two seconds, unless that would disturb what the user is doing.

import { morph } from "./morph.js";

const INTERVAL = 2000;
const LONGEST_INTERVAL = 10_000;
const indicator = document.getElementById("live");
let paused = sessionStorage.getItem("walq-paused") === "true";
let latest = 0;

export const parse = async (response) => new DOMParser().parseFromString(await response.text(), "text/html");

function show(status) {
  indicator.textContent = indicator.dataset.status = status;
}

function wouldDisturb(fresh) {
  const row = document.activeElement.closest("tr[data-key]");
  const rowLeaves = row && !fresh.querySelector(`tr[data-key="${CSS.escape(row.dataset.key)}"]`);
  return rowLeaves || !getSelection().isCollapsed || document.querySelector("main :checked, dialog[open]");
}

export async function refresh({ always = false } = {}) {
  const turn = ++latest;
  let response, fresh;
  try {
    response = await fetch(location.href, { signal: AbortSignal.timeout(30_000) });
    fresh = await parse(response);
  } catch {
    return show("Offline");
  }
  if (turn !== latest) return;
  if (!response.ok) return show({ 401: "Signed out", 404: "Gone" }[response.status] ?? "Unavailable");
  if (!always && paused) return;
  if (!always && wouldDisturb(fresh)) return show("Held");
  for (const region of document.querySelectorAll("[data-live]")) morph(region, fresh.getElementById(region.id));
  show(paused ? "Paused" : "Live");
}

async function poll() {
  const began = performance.now();
  if (!paused && !document.hidden) await refresh();
  // A search that reads the whole table is repeated less often.
  setTimeout(poll, Math.min(Math.max(INTERVAL, 10 * (performance.now() - began)), LONGEST_INTERVAL));
}

indicator.addEventListener("click", () => {
  paused = !paused;
  sessionStorage.setItem("walq-paused", paused);
  show(paused ? "Paused" : "Live");
  if (!paused) refresh();
});
document.addEventListener("visibilitychange", () => paused || document.hidden || refresh());
show(paused ? "Paused" : "Live");
setTimeout(poll, INTERVAL);
