"use strict";

// Keeping a page up to date. Its `data-part`s are patched in place, so that what the reader has
// scrolled, opened, selected or focused stays as it is.

const POLL_MS = { "": 700, slowly: 2000 };
const CHART_MS = 10000;
const RETRY_MS = 5000;

const pause = (ms) => new Promise((wake) => setTimeout(wake, ms));

async function fetchPage(address) {
  // A redirect leads to the host's sign-in.
  const response = await fetch(address, { redirect: "manual" }).catch(() => null);
  return response?.ok ? new DOMParser().parseFromString(await response.text(), "text/html") : null;
}

function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (!(old instanceof Element)) return void (old.nodeValue = fresh.nodeValue);
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  patchChildren(old, fresh);
}

// A child is matched by its id, or else to the next old one of its kind.
function patchChildren(old, fresh) {
  const key = (node) => `${node.nodeName} ${node.id || node.classList?.[0] || ""}`;
  const spare = new Map();
  for (const node of [...old.childNodes].reverse()) {
    if (!spare.has(key(node))) spare.set(key(node), []);
    spare.get(key(node)).push(node);
  }
  const children = [...fresh.childNodes].map((node) => {
    const kept = spare.get(key(node))?.pop();
    if (kept) patch(kept, node);
    return kept ?? node;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  // Moving an element loses its scroll, so text is what moves.
  let next = old.firstElementChild;
  for (const node of children.filter((node) => node instanceof Element)) {
    if (node === next) next = next.nextElementSibling;
    else old.insertBefore(node, next);
  }
  children.reduceRight((after, node) => {
    if (!(node instanceof Element) && (node.parentNode !== old || node.nextSibling !== after)) {
      old.insertBefore(node, after);
    }
    return node;
  }, null);
}

// Asks for the page again and again, and never keeps the viewer busy for more than a fifth of the time.
async function poll(address, interval, update) {
  for (let ms = interval(true); ms !== undefined; ) {
    await pause(ms);
    if (document.hidden) {
      await new Promise((wake) => document.addEventListener("visibilitychange", wake, { once: true }));
    }
    const began = performance.now();
    const page = await fetchPage(address);
    document.body.classList.toggle("stale", !page);
    if (page) update(page);
    ms = interval() && Math.max(page ? interval() : RETRY_MS, 4 * (performance.now() - began));
  }
}

function updateParts(page) {
  steadily(() => {
    for (const fresh of page.querySelectorAll("[data-part]")) {
      const old = document.getElementById(fresh.id);
      if (old) patch(old, fresh);
    }
    updateRequests(page);
  });
  document.title = page.title;
}

function reveal(hash) {
  const target = document.getElementById(hash.slice(1));
  for (let closed; (closed = target?.closest("details:not([open])")); ) {
    closed.open = true;
    target.scrollIntoView();
  }
}

// `last`, or the start of an id, may come to stand for another run.
const address = new URL(location);
const shownRun = document.querySelector("#status[data-run]");
if (shownRun) address.searchParams.set("id", shownRun.dataset.run);
poll(address, () => POLL_MS[document.querySelector("[data-open]")?.dataset.open], updateParts);
// The list doesn't wait for its charts.
for (const holder of document.querySelectorAll("[data-load]")) {
  const update = (page) => patchChildren(holder, page.getElementById(holder.id));
  poll(holder.dataset.load, (first) => (first ? 0 : CHART_MS), update);
}
reveal(location.hash);
addEventListener("hashchange", () => reveal(location.hash));
