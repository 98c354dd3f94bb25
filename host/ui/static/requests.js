"use strict";

// One gesture answers one request, the one that the person saw. So a card is answered where it
// stands and never leaves the page, and buttons that have just come or moved take no click.

const HOLD_MS = 1500;
const OUTCOMES = { recorded: ["good", "✓ "], closed: ["doubt", ""] };

const openCards = () => [...document.querySelectorAll(".request:not(.closed):has(form)")];
const holds = new WeakMap();

// Drafts last as long as the tab. Where storage is off or full, they last as long as the page.
const remembered = {
  key: (name) => `${location.pathname.split("/")[1]} ${name}`,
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
    const { x, y } = card.querySelector(".buttons").getBoundingClientRect();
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
  const form = card.querySelector("form");
  const hadFocus = form.contains(document.activeElement);
  form.style.minHeight = `${form.getBoundingClientRect().height}px`;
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
    const response = await fetch("./answer", { method: "POST", body, headers });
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
  }
}

function restoreDraft(card) {
  const draft = { ...remembered.get(card.id), by: remembered.get("by") };
  for (const field of card.querySelectorAll("textarea, input:not([type=hidden])")) {
    const value = draft[field.name];
    if (value === undefined || value === null) continue;
    if (field.matches("[type=radio], [type=checkbox]")) field.checked = field.value === value;
    else field.value = value;
  }
}

// From a fresh copy of a run's page. A card that is being sent waits for its own reply.
function updateRequests(page) {
  for (const card of openCards()) {
    if (page.getElementById(card.id) || card.matches(".sending")) continue;
    const answer = page.getElementById(card.id.replace("request-", "answer-"));
    const words = answer ? `Already answered: ${answer.dataset.words}.` : "It needs no answer now.";
    closeCard(card, "closed", words);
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
