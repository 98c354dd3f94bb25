"use strict";

const POLL_MS = 700;

async function fetchPage(address) {
  const response = await fetch(address);
  if (!response.ok) throw new Error(`the viewer answered ${response.status}`);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

// The charts read every run, so the list doesn't wait for them.
async function load(placeholder) {
  const page = await fetchPage(placeholder.dataset.load);
  placeholder.replaceWith(page.getElementById(placeholder.id));
}

// Keeps what the reader has opened and focused.
function swap(old, fresh) {
  const focused = old.contains(document.activeElement) ? document.activeElement : null;
  const holder = focused?.closest("[id]")?.id;
  const opened = [...old.querySelectorAll("details[id]")].map((one) => [one.id, one.open]);
  old.className = fresh.className;
  old.toggleAttribute("data-open", fresh.hasAttribute("data-open"));
  old.replaceChildren(...fresh.childNodes);
  for (const [id, open] of opened) document.getElementById(id)?.toggleAttribute("open", open);
  const again = focused?.isConnected ? focused : document.getElementById(holder)?.firstElementChild;
  again?.focus({ preventScroll: true });
}

async function follow() {
  const parts = (page) => [...page.querySelectorAll("[data-part]")];
  const served = new Map(parts(document).map((part) => [part.id, part.outerHTML]));
  let pause = POLL_MS;
  while (document.querySelector("[data-open]")) {
    await new Promise((wake) => setTimeout(wake, pause));
    if (document.hidden) continue;
    const began = performance.now();
    const page = await fetchPage(location.href).catch(() => null);
    document.body.classList.toggle("stale", !page);
    pause = page ? Math.max(POLL_MS, 4 * (performance.now() - began)) : 5000;
    if (!page) continue;
    steadily(() => {
      updateRequests(page);
      for (const fresh of parts(page)) {
        if (served.get(fresh.id) === fresh.outerHTML) continue;
        served.set(fresh.id, fresh.outerHTML);
        swap(document.getElementById(fresh.id), fresh);
      }
    });
    document.title = page.title;
  }
}

function reveal(hash) {
  const target = document.getElementById(hash.slice(1));
  if (target instanceof HTMLDetailsElement) target.open = true;
}

follow();
document.querySelectorAll("[data-load]").forEach((one) => load(one).catch(() => {}));
reveal(location.hash);
addEventListener("hashchange", () => reveal(location.hash));
