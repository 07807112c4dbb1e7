// Keeps the page up to date, and adds the keys and buttons. Every page can be read without it.
"use strict";

const LEAST_PAUSE = 3000;
// A page that is slow to make is asked for less often, so that it cannot keep the operator busy.
const PAUSE_PER_WORK = 20;
const PATIENCE = 10000;

const root = document.documentElement;
const find = (selector) => document.querySelector(selector);
root.dataset.theme = localStorage.theme ?? "";

// Changes only what differs, so that focus, selection and typing survive.
function morph(old, fresh) {
  if (old.isEqualNode(fresh) || old.id === "pointed") return;
  if (old.nodeName !== fresh.nodeName || !(old instanceof Element)) return old.replaceWith(fresh);
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const [olds, freshes] = [[...old.childNodes], [...fresh.childNodes]];
  freshes.forEach((child, at) => (at < olds.length ? morph(olds[at], child) : old.append(child)));
  olds.slice(freshes.length).forEach((child) => child.remove());
}

function useLocalTime(page) {
  for (const time of page.querySelectorAll("time")) {
    const style = { dateStyle: "medium", timeStyle: "medium" };
    time.textContent = new Date(time.dateTime).toLocaleString([], style);
  }
}

function say(state) {
  const button = find("#live");
  if (button.dataset.state !== state) button.textContent = button.dataset.state = state;
}

const isPaused = () => find("#live").dataset.state === "Paused";

async function update() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!response.headers.get("content-type").startsWith("text/html")) throw new Error("no page");
  if (isPaused()) return;
  useLocalTime(page);
  const link = document.activeElement.getAttribute("href");
  morph(find("main"), page.querySelector("main"));
  // Rows move down as jobs arrive, and the focus goes with its own.
  if (link && document.activeElement.getAttribute("href") !== link) {
    find(`main a[href="${CSS.escape(link)}"]`)?.focus({ preventScroll: true });
  }
  point(find(".map a:hover") ?? document.activeElement);
  say("Live");
}

async function keepUp() {
  const since = performance.now();
  let pause = LEAST_PAUSE;
  if (!document.hidden && !isPaused()) {
    await update().then(
      () => (pause = Math.max(pause, PAUSE_PER_WORK * (performance.now() - since))),
      () => isPaused() || say("Out of date"),
    );
  }
  setTimeout(keepUp, Math.min(pause, 60000));
}

function point(element) {
  find("#pointed")?.replaceChildren(element.closest(".map a")?.title ?? "");
}

function moveOnMap(event) {
  const tiles = [...event.target.parentElement.children];
  const at = tiles.indexOf(event.target);
  const row = tiles.filter((tile) => tile.offsetTop === tiles[0].offsetTop).length;
  const to = {
    ArrowLeft: at - 1,
    ArrowRight: at + 1,
    ArrowUp: at - row,
    ArrowDown: at + row,
    Home: 0,
    End: tiles.length - 1,
  }[event.key];
  if (to === undefined) return;
  event.preventDefault();
  tiles[to]?.focus();
}

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input")) return;
  if (event.key === "/" && find("[type=search]")) {
    event.preventDefault();
    find("[type=search]").focus();
  } else if (event.target.matches(".map a")) {
    moveOnMap(event);
  }
});

addEventListener("click", async ({ target }) => {
  const button = target.closest("button");
  if (button?.id === "live") {
    say(isPaused() ? "Live" : "Paused");
  } else if (button?.id === "theme") {
    const prefersDark = matchMedia("(prefers-color-scheme: dark)").matches;
    const isDark = root.dataset.theme ? root.dataset.theme === "dark" : prefersDark;
    root.dataset.theme = localStorage.theme = isDark ? "light" : "dark";
  } else if (button) {
    await navigator.clipboard.writeText(button.querySelector("code").textContent);
    button.classList.add("copied");
    setTimeout(() => button.classList.remove("copied"), 1500);
  }
});

for (const type of ["focusin", "mouseover"]) {
  addEventListener(type, (event) => point(event.target));
}

addEventListener("DOMContentLoaded", () => {
  useLocalTime(document);
  setTimeout(keepUp, LEAST_PAUSE);
});
