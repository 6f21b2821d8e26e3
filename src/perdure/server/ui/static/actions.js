// Forms, dialogs and selections. Whatever comes from the server is set as text, never as markup.
"use strict";

const byId = (id) => document.getElementById(id);
let toastTimer;

function toast(message, isProblem = false) {
  Object.assign(byId("toast"), { textContent: message, hidden: false }).classList.toggle("bad", isProblem);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (byId("toast").hidden = true), isProblem ? 10000 : 5000);
}

function confirmed(question) {
  const dialog = byId("confirm");
  byId("question").textContent = question;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

function valuesOf(form, submitter) {
  const values = new URLSearchParams(new FormData(form, submitter));
  for (const { name, value } of form.querySelectorAll("[type=datetime-local]")) {
    if (value) values.set(name, new Date(value).toISOString());
  }
  return values;
}

async function post(url, body) {
  const response = await fetch(url, { method: "POST", body }).catch(() => null);
  const answer = await response?.json().catch(() => null);
  if (!answer) throw new Error("The server did not answer. Check whether it took effect before you try again.");
  if (!response.ok) throw new Error(answer.detail);
  return { ...answer, go: answer.go && new URL(answer.go, response.url) };
}

const sending = new WeakSet();

async function send(form, submitter) {
  // Read before asking, so that what is confirmed is what was on the page.
  const url = submitter?.getAttribute("formaction") ?? form.getAttribute("action");
  const values = valuesOf(form, submitter);
  const question = submitter?.dataset.confirm ?? form.dataset.confirm;
  if (sending.has(form) || (question && !(await confirmed(question)))) return;
  const problem = form.querySelector(".problem");
  sending.add(form);
  problem?.replaceChildren();
  problem?.classList.remove("note");
  try {
    const { go, message, secret } = await post(url, values);
    if (go) return location.assign(go);
    if (submitter?.hasAttribute("data-stay")) {
      problem.classList.add("note");
      problem.textContent = message;
    } else {
      form.closest("dialog")?.close();
      form.reset();
      if (secret) showSecret(secret);
      else toast(message);
      if (!secret) await refresh();
    }
  } catch (error) {
    if (problem) problem.textContent = error.message;
    else toast(error.message, true);
  }
  sending.delete(form);
}

// The page is refreshed only afterwards, since the first admin key signs its maker out.
function showSecret(secret) {
  const dialog = byId("secret");
  const text = dialog.querySelector("pre");
  text.textContent = secret;
  dialog.onclose = () => {
    text.replaceChildren();
    refresh();
  };
  dialog.showModal();
}

addEventListener("submit", (event) => {
  const form = event.target;
  const method = form.getAttribute("method");
  if (method === "dialog") return;
  event.preventDefault();
  if (method === "post") send(form, event.submitter);
  else location.search = new URLSearchParams([...valuesOf(form)].filter(([, value]) => value));
});

// Coming back to a form that has led elsewhere, it must work again.
addEventListener("pageshow", () => [...document.forms].forEach((form) => sending.delete(form)));

async function copy(text) {
  getSelection().selectAllChildren(text);
  if (!navigator.clipboard) return; // without HTTPS, the reader copies the selection
  await navigator.clipboard.writeText(text.textContent);
  getSelection().removeAllRanges();
  toast("Copied");
}

addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (!button) return;
  // The second half of a double click could land on the approval that has moved up.
  if (event.detail > 1 && button.name === "decision") event.preventDefault();
  const { open, step, close, reveal } = button.dataset;
  if (open) {
    const field = byId(open).querySelector("[name=from_step]");
    if (field) field.value = step ?? "";
    byId(open).querySelector(".problem").replaceChildren();
    byId(open).showModal();
  }
  if (close !== undefined) button.closest("dialog").close();
  if (reveal) byId(reveal).hidden = !byId(reveal).hidden;
  if ("copy" in button.dataset) copy(button.closest(".card, dialog").querySelector("pre"));
});

function countSelection() {
  const count = document.querySelectorAll("[name=run]:checked").length;
  byId("bulk")?.querySelector("b").replaceChildren(`${count} selected`);
}

addEventListener("refreshed", countSelection);
addEventListener("change", ({ target }) => {
  if (target.matches("[data-all]")) {
    for (const box of target.form.querySelectorAll("[name=run]")) box.checked = target.checked;
  }
  countSelection();
  if (target.matches("[data-reload]")) location.search = new URLSearchParams({ [target.name]: target.value });
  if (target.matches("[data-auto] select")) target.form.requestSubmit();
});

for (const input of document.querySelectorAll("[data-time]")) {
  const date = new Date(input.dataset.time);
  if (!isNaN(date)) input.value = new Date(date - date.getTimezoneOffset() * 60000).toISOString().slice(0, 19);
}

for (const form of document.querySelectorAll("[data-preview]")) {
  let turn = 0;
  const cell = (tag, textContent) => Object.assign(document.createElement(tag), { textContent });
  const preview = async () => {
    const own = ++turn;
    const asked = post(form.dataset.preview, valuesOf(form));
    const { times, problem } = await asked.catch((error) => ({ times: [], problem: error.message }));
    const cells = times.flatMap((time) => [cell("dt", timeText(new Date(time), "ago")), cell("dd", timeText(new Date(time), "full"))]);
    if (own === turn) byId("preview").replaceChildren(...(problem ? [cell("dd", problem)] : cells));
  };
  form.elements.timezone.value ||= Intl.DateTimeFormat().resolvedOptions().timeZone;
  form.addEventListener("input", preview);
  preview();
}
