// Keeps the parts of a page that are marked data-live up to date. Everything else works without scripts.
"use strict";

const SHORTEST_PAUSE_MS = 2000;
// However slow the database is, an open page keeps it busy for a fiftieth of the time at most.
const PAUSE_PER_WORK = 50;
const LONGEST_PAUSE_MS = 60000;
// A refresh that takes longer than the first marks the page as out of date. At the second it is given up.
const PATIENCE_MS = 3000;
const TIMEOUT_MS = 30000;

const toggle = document.getElementById("live");
const stale = document.getElementById("stale");
const parts = () => [...document.querySelectorAll("[data-live]")];
const isOn = () => toggle.getAttribute("aria-pressed") === "true";

function showState() {
  const state = !isOn() ? "Paused" : !stale.hidden ? "Out of date" : document.querySelector(".held") ? "Held" : "Live";
  toggle.textContent = toggle.dataset.state = state;
  toggle.title = state === "Held" ? "The outlined part has changed. It waits while you work or point in it." : "";
}

function markStale(cause) {
  stale.textContent = `This page is out of date: ${cause}`;
  stale.hidden = false;
  showState();
}

// Rows must not move under someone who is choosing, typing, copying, or about to press a button.
function isInUse(part) {
  const selection = getSelection();
  return (
    part.querySelector(":checked, details[open], button:hover, button:focus-visible") ||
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
  const impatience = setTimeout(() => markStale("the server does not answer"), PATIENCE_MS);
  try {
    // An address with a password in it cannot be fetched.
    const address = location.origin + location.pathname + location.search;
    const response = await fetch(address, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    for (const part of parts()) {
      const fresh = page.getElementById(part.id);
      if (!fresh) throw new Error(page.getElementById("error")?.textContent ?? `status ${response.status}`);
      part.classList.remove("held");
      if (fresh.innerHTML === part.innerHTML.replaceAll(' open=""', "")) continue;
      if (isInUse(part)) part.classList.add("held");
      else replace(part, fresh);
    }
    stale.hidden = true;
    showState();
  } catch (error) {
    markStale(error.message);
  } finally {
    clearTimeout(impatience);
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
  toggle.onclick = () => {
    toggle.setAttribute("aria-pressed", !isOn());
    if (isOn()) refresh();
    else showState();
  };
  showState();
  keepUp(SHORTEST_PAUSE_MS);
  // A page that comes back from another tab or from the Back button has not been refreshed meanwhile.
  document.addEventListener("visibilitychange", () => isOn() && !document.hidden && refresh());
}

// The second click of a double click must do nothing. It would repeat the action, or land on a button of the next page.
let isPosting = false;
addEventListener("pageshow", () => (isPosting = false));
addEventListener("click", (event) => event.detail > 1 && event.target.form?.method === "post" && event.target.matches("button") && event.preventDefault());
addEventListener("submit", (event) => {
  if (isPosting) event.preventDefault();
  isPosting = (event.submitter?.formMethod || event.target.method) === "post";
  // A load that the operator stops must not leave the page's buttons dead.
  setTimeout(() => (isPosting = false), PATIENCE_MS);
});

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
