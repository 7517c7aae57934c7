// Posts an action's form without leaving the page, asking first where its button says to.

import { parse, refresh } from "./live.js";

const dialog = document.getElementById("confirm");
const toast = document.getElementById("toast");
let fading;

function confirmed(question) {
  document.getElementById("question").textContent = question;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}

function tell(text, ok) {
  toast.textContent = text;
  toast.className = ok ? "" : "failed";
  clearTimeout(fading);
  fading = setTimeout(() => toast.replaceChildren(), ok ? 5000 : 12_000);
}

document.addEventListener("submit", async (event) => {
  const { target: form, submitter: button } = event;
  if (!form.matches("[data-action]")) return;
  event.preventDefault();
  if (form.ariaBusy) return;
  const address = button.getAttribute("formaction") ?? form.action;
  const body = new URLSearchParams(new FormData(form));
  if (button.dataset.confirm && !(await confirmed(button.dataset.confirm))) return;
  form.ariaBusy = "true";
  try {
    const response = await fetch(address, { method: "POST", body });
    const answer = await parse(response);
    tell((answer.getElementById("message") ?? answer.body).textContent, response.ok);
    if (response.ok) for (const box of document.querySelectorAll("main :checked")) box.checked = false;
  } catch {
    tell("The dashboard did not answer. Look before you try again: the change may have been made.", false);
  }
  await refresh({ always: true });
  form.ariaBusy = null;
});

document.addEventListener("change", ({ target }) => {
  if (target.id !== "tick-all") return;
  for (const box of document.querySelectorAll("[name=id]")) box.checked = target.checked;
});
