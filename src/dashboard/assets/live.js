// Keeps the parts of a page that are marked data-live up to date. Everything else works without scripts.
"use strict";

const SHORTEST_PAUSE_MS = 2000;
// However slow the database is, an open page keeps it busy for a fiftieth of the time at most.
const PAUSE_PER_WORK = 50;
const LONGEST_PAUSE_MS = 60000;

const toggle = document.getElementById("live");
const stale = document.getElementById("stale");
const parts = () => [...document.querySelectorAll("[data-live]")];
const isOn = () => toggle.getAttribute("aria-pressed") === "true";

// Rows must not move under someone who is choosing, typing, copying, or about to press a button.
function isInUse(part) {
  const selection = getSelection();
  return (
    part.querySelector(":checked, details[open], button:hover, button:focus") ||
    (!selection.isCollapsed && part.contains(selection.anchorNode))
  );
}

function replace(part, fresh) {
  const focused = part.contains(document.activeElement) && document.activeElement;
  part.replaceWith(fresh);
  if (focused) {
    const isSame = (other) => (focused.id ? other.id === focused.id : other.href === focused.href);
    [...fresh.querySelectorAll("a, [id]")].find(isSame)?.focus({ preventScroll: true });
  }
}

async function refresh() {
  try {
    // An address with a password in it cannot be fetched.
    const response = await fetch(location.origin + location.pathname + location.search);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (!response.ok) throw new Error(page.getElementById("error")?.textContent ?? `status ${response.status}`);
    for (const part of parts().filter((part) => !isInUse(part))) {
      const fresh = page.getElementById(part.id);
      if (fresh && !fresh.isEqualNode(part)) replace(part, fresh);
    }
    stale.hidden = true;
  } catch (error) {
    stale.textContent = `This page is out of date: ${error.message}`;
    stale.hidden = false;
  }
}

async function keepUp(pause) {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, pause));
    const began = performance.now();
    if (isOn() && !document.hidden) await refresh();
    pause = Math.min(Math.max(SHORTEST_PAUSE_MS, PAUSE_PER_WORK * (performance.now() - began)), LONGEST_PAUSE_MS);
  }
}

if (parts().length > 0) {
  toggle.hidden = false;
  toggle.onclick = () => toggle.setAttribute("aria-pressed", !isOn());
  keepUp(SHORTEST_PAUSE_MS);
}

addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.matches("input, select")) {
    event.preventDefault();
    document.getElementById("search").focus();
  }
});

addEventListener("change", ({ target }) => {
  if (target.id === "tick-all") {
    document.querySelectorAll("input[name=id]").forEach((box) => (box.checked = target.checked));
  }
});
