// Not a module: it must run before the first paint, or the other theme would flash.
document.documentElement.dataset.theme = localStorage.getItem("walq-theme") ?? "";

document.addEventListener("click", (event) => {
  if (!event.target.closest("#theme")) return;
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const chosen = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  root.dataset.theme = chosen === system ? "" : chosen;
  localStorage.setItem("walq-theme", root.dataset.theme);
});
