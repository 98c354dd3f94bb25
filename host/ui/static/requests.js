"use strict";

// One gesture answers one request, the one that the person saw. So a card is answered where it
// stands and never leaves the page, and buttons that have just come or moved take no click.

const HOLD_MS = 1500;
const ASK_AGAIN_MS = 30000;
const WATCH_EDIT_MS = 60000;
const OUTCOMES = { recorded: ["good", "✓ "], closed: ["doubt", ""], refused: ["bad", "✗ "] };

const openCards = () => [...document.querySelectorAll(".request:not(.closed):has(.answer)")];
const holds = new WeakMap();
const askedAt = new WeakMap();
const editsWatchedUntil = new Map();

// Drafts last as long as the tab. Where storage is off or full, they last as long as the page.
const remembered = {
  key(name) {
    const operator = document.getElementById("operator")?.textContent;
    return JSON.stringify([new URL(".", location).pathname, operator, name]);
  },
  get(name) {
    try {
      return JSON.parse(sessionStorage.getItem(this.key(name)));
    } catch {
      return null;
    }
  },
  set(name, value) {
    try {
      sessionStorage.removeItem(this.key(name));
      if (value !== null) sessionStorage.setItem(this.key(name), JSON.stringify(value));
    } catch {}
  },
};

function hold(card, ms) {
  clearTimeout(holds.get(card));
  card.classList.add("held");
  holds.set(card, setTimeout(() => card.classList.remove("held"), ms));
}

// Every change to a page with requests goes through here.
function steadily(change) {
  const place = (card) => {
    const { x, y } = (card.querySelector(".buttons") ?? card).getBoundingClientRect();
    return `${Math.round(x)} ${Math.round(y)}`;
  };
  const before = new Map(openCards().map((card) => [card, place(card)]));
  change();
  for (const card of openCards()) if (before.get(card) !== place(card)) hold(card, HOLD_MS);
}

function say(card, words) {
  const outcome = card.querySelector(".outcome");
  outcome.setAttribute("role", "status");
  outcome.hidden = false;
  outcome.firstElementChild.textContent = words;
  return outcome;
}

function closeCard(card, state, words) {
  const [tone, sign] = OUTCOMES[state];
  const form = card.querySelector(".answer");
  const hadFocus = form.contains(document.activeElement);
  form.style.minHeight = `${form.getBoundingClientRect().height}px`;
  card.classList.remove("good");
  card.classList.add("closed", tone);
  card.querySelector(".sign").style.visibility = "hidden";
  const outcome = say(card, sign + words);
  if (hadFocus) outcome.focus({ preventScroll: true });
  remembered.set(card.id, null);
}

async function post(form, submitter) {
  try {
    const body = new URLSearchParams(new FormData(form, submitter));
    const headers = { Accept: "application/json" };
    const response = await fetch("./answer", { method: "POST", body, headers, redirect: "manual" });
    if (response.type === "opaqueredirect") {
      return { state: "open", words: "This was not recorded. Reload the page to sign in again." };
    }
    if (response.ok) return await response.json();
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    return { state: "open", words: (page.querySelector(".reason") ?? page.body).textContent };
  } catch {
    const words = "The viewer didn't reply, so this may not be on record. It is safe to try again.";
    return { state: "open", words };
  }
}

async function submit(event) {
  const card = event.target.closest(".request");
  if (!card) return;
  event.preventDefault();
  if (card.matches(".sending, .closed")) return;
  card.classList.add("sending");
  const { state, words } = await post(event.target, event.submitter);
  card.classList.remove("sending");
  steadily(() => (state === "open" ? say(card, words) : closeCard(card, state, words)));
  if (state === "recorded" && card.querySelector(".changed")) {
    editsWatchedUntil.set(card, Date.now() + WATCH_EDIT_MS);
  }
}

function saveDraft({ target }) {
  const card = target.closest(".request");
  if (!card) return;
  if (target.name === "by") {
    remembered.set("by", target.value);
    for (const other of openCards()) {
      if (other !== card) other.querySelector("[name=by]").value = target.value;
    }
  } else {
    remembered.set(card.id, Object.fromEntries(new FormData(target.form)));
    markEdits(card);
  }
}

// The button says when it would send something other than the arguments above it.
function markEdits(card) {
  const fields = [...card.querySelectorAll(".edits :is(input, textarea, select)")];
  for (const one of fields) one.classList.toggle("changed", one.value !== (one.defaultValue ?? ""));
  if (card.querySelector(".changed")) card.querySelector(".edits").open = true;
}

function restoreDraft(card) {
  const draft = { ...remembered.get(card.id), by: remembered.get("by") };
  for (const field of card.querySelectorAll("textarea, select, input:not([type=hidden])")) {
    const value = draft[field.name];
    if (value === undefined || value === null) continue;
    if (field.matches("[type=radio], [type=checkbox]")) field.checked = field.value === value;
    else field.value = value;
  }
  markEdits(card);
}

function standing(card) {
  const request = card.id.replace("request-", "");
  const which = new URLSearchParams({ run: card.querySelector(".answer").dataset.run, request });
  return fetch(`./standing?${which}`).then((said) => said.json()).catch(() => null);
}

// The flow's own code judges an edit only when a host resumes the run.
async function watchEdit(card) {
  const reply = await standing(card);
  if (reply?.state === "refused") closeCard(card, reply.state, reply.words);
  if (reply?.state === "refused" || Date.now() > editsWatchedUntil.get(card)) {
    editsWatchedUntil.delete(card);
  }
}

// A card that has left the page may have been answered, or may only have moved to another page.
async function askAfter(card) {
  if (Date.now() - (askedAt.get(card) ?? -Infinity) < ASK_AGAIN_MS) return;
  askedAt.set(card, Date.now());
  const reply = await standing(card);
  // One that is being sent waits for its own reply.
  if (reply && reply.state !== "open" && !card.matches(".sending, .closed")) {
    steadily(() => closeCard(card, reply.state, reply.words));
  }
}

// From a fresh copy of the page.
function updateRequests(page) {
  for (const card of editsWatchedUntil.keys()) watchEdit(card);
  for (const card of openCards()) {
    if (!page.getElementById(card.id) && !card.matches(".sending")) askAfter(card);
  }
  for (const card of document.querySelectorAll(".request:not(:has(.answer))")) {
    if (!page.getElementById(card.id)) card.remove();
  }
  for (const card of page.querySelectorAll(".request")) {
    if (document.getElementById(card.id)) continue;
    document.getElementById("requests").append(card);
    restoreDraft(card);
  }
}

// The second half of a double click on a link lands on the page that the first half opened.
function noteLeaving({ target, detail }) {
  const leaves = target.closest("a[href], form:not(.request form) button");
  if (leaves && detail) remembered.set("left", Date.now());
}

function arrive() {
  const ms = Math.min(HOLD_MS, remembered.get("left") + HOLD_MS - Date.now());
  for (const card of openCards()) {
    restoreDraft(card);
    if (ms > 0) hold(card, ms);
  }
}

addEventListener("submit", submit);
addEventListener("input", saveDraft);
addEventListener("click", noteLeaving);
addEventListener("pageshow", (event) => event.persisted && arrive());
arrive();
