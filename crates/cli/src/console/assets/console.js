// Keeps the page live, follows links with the token, and sends repairs to the API. The server makes all the markup.
"use strict";

const REFRESH_MS = 2000;
const PATIENCE_MS = 45000;
/** A slow page is asked for less often, so that open tabs cannot load the database. */
const REST_PER_WORK = 10;
const TOKEN = "estorno-token";
const THEME = "estorno-theme";

let isLive = true;
/** Counts loads, so that a late answer does not replace a newer page. */
let loads = 0;
/** Rows hold still while the pointer is on its way to one. */
let aimedAt = -REFRESH_MS;
let timer = 0;
let toastTimer = 0;
/** The address of what is shown, less its fragment. */
let shown = location.pathname + location.search;

/**
 * @param {string} selector
 * @param {ParentNode} within
 */
function one(selector, within = document) {
  return /** @type {HTMLElement} */ (within.querySelector(selector));
}

const dialog = /** @type {HTMLDialogElement} */ (one("dialog"));
const storedToken = () => sessionStorage.getItem(TOKEN) ?? localStorage.getItem(TOKEN);

/**
 * @param {string} url
 * @param {RequestInit} options
 */
function request(url, options = {}) {
  const token = storedToken();
  const headers = token === null ? undefined : { Authorization: `Bearer ${token}` };
  return fetch(url, { headers, signal: AbortSignal.timeout(PATIENCE_MS), ...options });
}

function forgetToken() {
  sessionStorage.removeItem(TOKEN);
  localStorage.removeItem(TOKEN);
}

/** @param {Node | undefined} node */
function keyOf(node) {
  return node instanceof Element ? node.getAttribute("data-key") : null;
}

/**
 * Changes only what differs, which keeps the focus, what is being typed, and what is scrolled or unfolded.
 * @param {ChildNode} old
 * @param {ChildNode} fresh
 */
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (!(old instanceof Element && fresh instanceof Element) || old.tagName !== fresh.tagName || keyOf(old) !== keyOf(fresh)) {
    old.replaceWith(fresh);
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const children = [...fresh.childNodes];
  const keys = new Set(children.map(keyOf)).add(null);
  for (const child of [...old.children]) if (!keys.has(keyOf(child))) child.remove();
  children.forEach((child, index) => {
    const there = old.childNodes[index];
    if (there && (keyOf(child) === null || keyOf(child) === keyOf(there))) morph(there, child);
    else old.insertBefore(child, there ?? null);
  });
  while (old.childNodes.length > children.length) old.lastChild?.remove();
}

/** @param {HTMLElement} page */
function dress(page) {
  page.querySelector("#live")?.setAttribute("aria-pressed", String(isLive));
  for (const table of page.querySelectorAll("table")) {
    const titles = [...table.rows[0].cells].map((cell) => cell.textContent ?? "");
    for (const cell of table.querySelectorAll("td")) cell.dataset.label = titles[cell.cellIndex];
  }
  return page;
}

/** A narrow screen shows only a part of a diagram. */
function showTrouble() {
  const [diagram, shape] = [one(".diagram"), one(".shape.bad")];
  if (shape) diagram.scrollLeft += shape.getBoundingClientRect().right - diagram.getBoundingClientRect().right + 48;
}

/** @param {boolean} isNewPage */
async function load(isNewPage) {
  const [turn, started] = [++loads, performance.now()];
  clearTimeout(timer);
  try {
    const answer = await request(location.href);
    const fresh = new DOMParser().parseFromString(await answer.text(), "text/html");
    if (turn !== loads) return;
    const [page, old] = [dress(one("#page", fresh)), one("#page")];
    const wasRefused = answer.status === 401 && storedToken() !== null;
    document.title = fresh.title;
    shown = location.pathname + location.search;
    one("#offline").hidden = true;
    if (isNewPage || page.className !== old.className) {
      dialog.close();
      old.replaceWith(page);
      one(answer.status === 401 ? "[autofocus]" : "main").focus({ preventScroll: true });
      const target = document.getElementById(decodeURIComponent(location.hash.slice(1)));
      if (target) target.scrollIntoView();
      else scrollTo(0, 0);
      showTrouble();
    } else {
      const hadFocus = old.contains(document.activeElement);
      morph(old, page);
      if (hadFocus && document.activeElement === document.body) one("main").focus({ preventScroll: true });
    }
    if (wasRefused) {
      forgetToken();
      one("#sign-in .error").textContent = "That token is not right.";
    }
  } catch {
    if (turn !== loads) return;
    one("#offline").hidden = false;
  }
  timer = setTimeout(tick, Math.max(REFRESH_MS, Math.min((performance.now() - started) * REST_PER_WORK, PATIENCE_MS)));
}

function tick() {
  const isBusy = document.hidden || dialog.open || getSelection()?.type === "Range" || one("#sign-in");
  if (isLive && !isBusy && performance.now() - aimedAt > REFRESH_MS) load(shown !== location.pathname + location.search);
  else timer = setTimeout(tick, REFRESH_MS);
}

/** @param {string} url */
function go(url) {
  history.pushState(null, "", url);
  load(true);
}

/**
 * @param {string} text
 * @param {string} tone
 */
function say(text, tone) {
  Object.assign(one("#toast"), { textContent: text, className: tone });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => one("#toast").replaceChildren(), tone === "bad" ? 12000 : 4000);
}

/**
 * JSON that was typed goes as it is, since parsing would round its numbers.
 * @param {string} fixed
 * @param {HTMLFormElement} form
 */
function bodyOf(fixed, form) {
  const typed = form.querySelector("textarea");
  const json = typed?.value.trim();
  if (json) JSON.parse(json);
  if (typed?.dataset.json === "body") return json ?? "";
  const fields = [...new FormData(form)].filter(([, value]) => String(value).trim() !== "");
  const isJson = (/** @type {string} */ name) => form.querySelector(`[name="${name}"]:is(textarea, [type="checkbox"])`) !== null;
  const members = fields.map(([name, value]) => `${JSON.stringify(name)}:${isJson(name) ? value : JSON.stringify(value)}`);
  return `{${[fixed.slice(1, -1), ...members].filter(Boolean).join(",")}}`;
}

/**
 * Throws why it was refused.
 * @param {DOMStringMap} action
 * @param {string | undefined} body
 */
async function post({ post: url = "", done = "" }, body) {
  const answer = await request(url, { method: "POST", body }).catch(() => {
    throw new Error("There was no answer. Look at the page before you try again.");
  });
  const result = await answer.json().catch(() => ({ detail: `The answer was ${answer.status}.` }));
  if (!answer.ok) throw new Error(result.detail);
  /** @type {{result: string, detail: string}[]} */
  const receipts = result.items ?? [];
  const missed = receipts.filter((receipt) => receipt.result !== "applied");
  if (missed.length > 0) say(`Not applied yet to ${missed.length} of ${receipts.length}: ${missed[0].detail}`, "bad");
  else say(answer.status === 202 ? "Stored. The timeline will show what came of it." : (result.detail ?? done), "good");
  load(false);
}

/** @param {HTMLButtonElement} button */
function act(button) {
  // A copy, since the page may change under an open dialog.
  const action = { ...button.dataset };
  const question = button.nextElementSibling;
  if (!question) {
    post(action, action.body).catch((error) => say(error.message, "bad"));
    return;
  }
  const form = document.createElement("form");
  form.append(...question.cloneNode(true).childNodes);
  one("h2", form).id = "question";
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const submit = one("button.primary", form);
    submit.toggleAttribute("disabled", true);
    try {
      await post(action, bodyOf(action.body ?? "{}", form));
      dialog.close();
    } catch (error) {
      one(".error", form).textContent = error instanceof Error ? error.message : String(error);
      submit.toggleAttribute("disabled", false);
    }
  });
  dialog.replaceChildren(form);
  dialog.showModal();
}

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const theme = (document.documentElement.dataset.theme || system) === "dark" ? "light" : "dark";
  document.documentElement.dataset.theme = theme;
  if (theme === system) localStorage.removeItem(THEME);
  else localStorage.setItem(THEME, theme);
}

document.addEventListener("click", (event) => {
  const target = event.target instanceof Element ? event.target.closest("a, button") : null;
  if (target instanceof HTMLAnchorElement) {
    if (event.ctrlKey || event.metaKey || event.shiftKey || event.altKey || target.matches(".skip")) return;
    event.preventDefault();
    go(target.href);
  } else if (target instanceof HTMLButtonElement) {
    if (target.matches("[data-post]")) act(target);
    if (target.matches("[data-cancel]")) dialog.close();
    if (target.id === "theme") switchTheme();
    if (target.id === "live") {
      isLive = !isLive;
      dress(one("#page"));
    }
    if (target.id === "sign-out") {
      forgetToken();
      load(true);
    }
  }
});

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (!(form instanceof HTMLFormElement) || event.defaultPrevented) return;
  event.preventDefault();
  const fields = new FormData(form);
  if (form.matches("#sign-in")) {
    // A header could not carry anything else, and no token has it.
    (fields.has("keep") ? localStorage : sessionStorage).setItem(TOKEN, String(fields.get("token")).trim().replace(/[^!-~]/g, "?"));
    load(true);
  } else {
    const given = [...fields].map(([name, value]) => [name, String(value).trim()]).filter(([, value]) => value !== "");
    go(form.action + (given.length > 0 ? `?${new URLSearchParams(given)}` : ""));
  }
});

document.addEventListener("keydown", (event) => {
  if (event.key === "/" && !dialog.open && !document.activeElement?.matches("input, textarea, select")) {
    event.preventDefault();
    one("#find input")?.focus();
  }
});

document.addEventListener("pointermove", (event) => {
  if (event.target instanceof Element && event.target.closest("tbody, .concern")) aimedAt = performance.now();
});

addEventListener("popstate", () => {
  dialog.close();
  if (shown !== location.pathname + location.search) load(true);
});

document.documentElement.dataset.theme = localStorage.getItem(THEME) ?? "";
dress(one("#page"));
showTrouble();
if (one("#sign-in") && storedToken() !== null) {
  one("#page").hidden = true;
  load(true).then(() => (one("#page").hidden = false));
} else {
  timer = setTimeout(tick, REFRESH_MS);
}
