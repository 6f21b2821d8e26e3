// Local times, and keeping a page fresh without disturbing what the reader is doing in it.
"use strict";

const clock = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const day = { month: "short", day: "numeric" };
const formats = Object.fromEntries(
  Object.entries({
    day,
    minute: clock,
    second: { ...clock, second: "2-digit" },
    full: { ...day, ...clock, second: "2-digit" },
    dated: { ...day, ...clock, year: "numeric" },
    title: { dateStyle: "full", timeStyle: "long" },
  }).map(([name, options]) => [name, new Intl.DateTimeFormat(undefined, options)]),
);
const relative = new Intl.RelativeTimeFormat("en");

function timeText(date, style) {
  if (style === "ago") {
    const seconds = (date - Date.now()) / 1000;
    const units = [["day", 86400], ["hour", 3600], ["minute", 60], ["second", 1]];
    const [unit, size] = units.find(([, size]) => Math.abs(seconds) >= size * 1.5) ?? [];
    return unit ? relative.format(Math.round(seconds / size), unit) : "just now";
  }
  const isOtherYear = Math.abs(date - Date.now()) > 180 * 86400e3;
  return formats[style === "full" && isOtherYear ? "dated" : style].format(date);
}

function localise(root) {
  for (const time of root.querySelectorAll("time")) {
    const date = new Date(time.dateTime);
    if (isNaN(date)) continue;
    time.textContent = timeText(date, time.dataset.style);
    time.title = formats.title.format(date);
  }
}

// Makes `old` like `fresh`. Elements are matched by id, or else by place.
function morph(old, fresh) {
  if (old.isEqualNode(fresh) || old.hasAttribute("data-keep")) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || name === "style" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const follows = old.matches("[data-follow]") && old.scrollHeight - old.scrollTop - old.clientHeight < 8;
  const wanted = new Set([...fresh.children].map((child) => child.id));
  const byId = new Map();
  for (const child of [...old.children].filter((child) => child.id)) {
    if (wanted.has(child.id)) byId.set(child.id, child);
    else child.remove();
  }
  let here = old.firstChild;
  for (const node of [...fresh.childNodes]) {
    const fits = here && !here.id && here.nodeName === node.nodeName;
    const match = node.id ? byId.get(node.id) : fits && here;
    if (!match) {
      old.insertBefore(node, here);
      continue;
    }
    // What lies between goes, since moving the match would cost it its focus.
    while (here !== match) {
      const next = here.nextSibling;
      here.remove();
      byId.delete(here.id);
      here = next;
    }
    here = match.nextSibling;
    if (match instanceof Element) morph(match, node);
    else if (match.data !== node.data) match.data = node.data;
  }
  while (here) {
    const next = here.nextSibling;
    here.remove();
    here = next;
  }
  if (follows) old.scrollTop = old.scrollHeight;
}

let timer;
let latest = 0;

async function refresh() {
  clearTimeout(timer);
  const began = performance.now();
  const turn = ++latest;
  const offline = document.getElementById("offline");
  try {
    const response = await fetch(location.href, { headers: { Accept: "text/html" } });
    const text = await response.text();
    if (turn !== latest) return;
    if (response.redirected) return location.assign(response.url);
    if (response.status === 404) return location.reload(); // such as a schedule that was deleted
    offline.hidden = response.ok;
    if (response.ok) {
      const page = new DOMParser().parseFromString(text, "text/html");
      localise(page);
      for (const id of ["main", "sections"]) morph(document.getElementById(id), page.getElementById(id));
      dispatchEvent(new Event("refreshed"));
    }
  } catch {
    offline.hidden = false;
  }
  plan(performance.now() - began);
}

// A page that is slow to make is asked for less often.
function plan(took = 0) {
  const seconds = Number(document.getElementById("main").dataset.refresh);
  if (!seconds) return;
  clearTimeout(timer);
  timer = setTimeout(() => {
    const isReading = !getSelection().isCollapsed || document.querySelector("#confirm[open], [name=run]:checked");
    if (document.hidden || isReading) plan();
    else refresh();
  }, Math.min(Math.max(seconds * 1000, took * 5), 15000));
}

function zoom(frame, scale) {
  const drawing = frame.querySelector("svg");
  drawing.style.width = `${drawing.viewBox.baseVal.width * Math.min(Math.max(scale, 0.05), 2)}px`;
}

addEventListener("click", ({ target }) => {
  const button = target.closest("[data-zoom]");
  if (!button) return;
  const frame = document.querySelector(".graph");
  const drawing = frame.querySelector("svg");
  const { width } = drawing.viewBox.baseVal;
  const factor = Number(button.dataset.zoom);
  zoom(frame, factor ? (factor * drawing.clientWidth) / width : Math.min(frame.clientWidth / width, 1));
});

localise(document);
for (const log of document.querySelectorAll("[data-follow]")) log.scrollTop = log.scrollHeight;
for (const frame of document.querySelectorAll(".graph")) {
  const fit = frame.clientWidth / frame.querySelector("svg").viewBox.baseVal.width;
  if (fit > 0.7 && fit < 1) zoom(frame, fit);
  // The last, since a group comes before the steps in it.
  const busy = [...frame.querySelectorAll(".failed, .running, .waiting")].at(-1);
  const [node, box] = [busy?.getBoundingClientRect(), frame.getBoundingClientRect()];
  if (node) frame.scrollTo(node.right - box.left - box.width * 0.7, node.top - box.top - box.height / 2);
}
document.querySelector("#sections [aria-current]")?.scrollIntoView({ block: "nearest", inline: "nearest" });
plan();
