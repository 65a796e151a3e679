// Keeps the page current, without letting a click land on something that the user has not seen. Every form also works
// without this script.
const POLL_INTERVAL_MS = 2000;
// Longer than a double click or a double tap, and shorter than reading a card.
const CLICK_GUARD_MS = 700;
const SUBMIT_TIMEOUT_MS = 10000;
const CONTROLS = "main :is(a, button)[id]";
const ROWS = "main .rows li > [id]";
// Read before anything below changes an attribute.
const regions = [...document.querySelectorAll("[data-live]")];
const serverHtml = new Map(regions.map((region) => [region.id, region.innerHTML]));

// Click guard: a control ignores the pointer just after it has appeared or moved.

const guardDeadlines = new Map();

function guardControls(controls) {
  for (const control of controls) guardDeadlines.set(control.id, performance.now() + CLICK_GUARD_MS);
  applyGuards();
}

function applyGuards() {
  for (const [id, deadline] of guardDeadlines) {
    const isGuarded = performance.now() < deadline;
    const control = document.getElementById(id);
    if (control) control.ariaDisabled = isGuarded ? "true" : null;
    if (!isGuarded) guardDeadlines.delete(id);
  }
}

setInterval(applyGuards, 100);
guardControls(document.querySelectorAll("main form button[id]"));
// A tap that closes a dialog would otherwise also press the button that is behind it.
addEventListener("beforetoggle", (event) => {
  guardControls(event.target.closest("form").querySelectorAll("button[id]:not([type=button])"));
}, true);
addEventListener("click", (event) => {
  // A keyboard's click has a detail of 0, and goes to the focused control wherever that is.
  if (event.detail && event.target.closest("[aria-disabled=true]")) event.preventDefault();
}, true);

// Drafts: a comment survives an update, a reload and a login, until a form is accepted, which is answered by a redirect.

const COMMENT_FIELDS = "[name=comment][id]";
const liveUrl = document.body.dataset.liveUrl;
if (liveUrl) history.replaceState(null, "", liveUrl + location.hash);
const draftKey = `draft ${location.pathname}${location.search}`;
let submittedAt = -Infinity;

function restoreDrafts() {
  const drafts = JSON.parse(sessionStorage.getItem(draftKey) ?? "{}");
  for (const field of document.querySelectorAll(COMMENT_FIELDS)) field.value = drafts[field.id] ?? field.value;
}

addEventListener("input", () => {
  const drafts = [...document.querySelectorAll(COMMENT_FIELDS)].map((field) => [field.id, field.value]);
  sessionStorage.setItem(draftKey, JSON.stringify(Object.fromEntries(drafts)));
});
addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (isSubmitting()) return event.preventDefault();
  submittedAt = performance.now();
  sessionStorage.setItem("submitted", draftKey);
});
addEventListener("pageshow", () => (submittedAt = -Infinity));

function isSubmitting() {
  return performance.now() < submittedAt + SUBMIT_TIMEOUT_MS;
}

if (performance.getEntriesByType("navigation")[0].redirectCount) {
  sessionStorage.removeItem(sessionStorage.getItem("submitted"));
}
sessionStorage.removeItem("submitted");
restoreDrafts();

// Live regions: an element marked data-live is replaced when the server's HTML for it changes.

const currentTab = document.querySelector("#tabs [aria-current]")?.id;
let pointer = null;
let pressedAt = -Infinity;

addEventListener("pointermove", (event) => (pointer = event.pointerType === "mouse" ? event : null));
document.documentElement.addEventListener("pointerleave", () => (pointer = null));
// Replacing a link between pointerdown and pointerup would lose the click. A context menu sends no pointerup.
addEventListener("pointerdown", (event) => (pressedAt = event.button ? -Infinity : performance.now()));
for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => (pressedAt = -Infinity));

function findUnderPointer(selector) {
  return pointer && document.elementFromPoint(pointer.clientX, pointer.clientY)?.closest(selector);
}

function getTop(element) {
  return element?.getBoundingClientRect().top;
}

// Returns false, and changes nothing, if the update would move the row under the pointer.
function replaceRegion(region, updated) {
  const row = findUnderPointer(ROWS);
  const rowTop = getTop(row);
  const previousNodes = [...region.childNodes];
  region.replaceChildren(...updated.childNodes);
  if (!row || getTop(document.getElementById(row.id)) === rowTop) return true;
  region.replaceChildren(...previousNodes);
  return false;
}

function updateRegions(page) {
  const focused = document.activeElement;
  const positions = new Map([...document.querySelectorAll(CONTROLS)].map((item) => [item.id, getTop(item)]));
  let isPaused = false;
  for (const region of regions) {
    const updated = page.getElementById(region.id);
    const html = updated?.innerHTML;
    if (!updated || html === serverHtml.get(region.id) || region.querySelector(":popover-open")) continue;
    if (replaceRegion(region, updated)) serverHtml.set(region.id, html);
    else isPaused = true;
  }
  document.getElementById("paused").hidden = !isPaused;
  guardControls([...document.querySelectorAll(CONTROLS)].filter((item) => positions.get(item.id) !== getTop(item)));
  if (currentTab) document.getElementById(currentTab).ariaCurrent = "page";
  restoreDrafts();
  if (focused !== document.activeElement) document.getElementById(focused.id)?.focus({ preventScroll: true });
}

async function refreshPage() {
  const response = await fetch(liveUrl === undefined ? "/status" : location.href, {
    headers: { "Outgate-Refresh": "1" },
    signal: AbortSignal.timeout(10000),
  });
  if (!response.ok) return response.status;
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  document.title = document.title.replace(/^(\(\d+\) )?/, page.title.match(/^\(\d+\) /)?.[0] ?? "");
  // A login in another tab changes the token.
  for (const field of document.querySelectorAll("[name=token]")) field.value = page.querySelector("[name=token]").value;
  if (!isSubmitting() && performance.now() > pressedAt + POLL_INTERVAL_MS) updateRegions(page);
  return response.status;
}

let pollTimer = null;

async function pollPage() {
  const status = await refreshPage().catch(() => 0);
  document.getElementById("logged-out").hidden = status !== 401;
  document.getElementById("stale").hidden = status === 200 || status === 401;
  schedulePoll(document.hidden ? 5 * POLL_INTERVAL_MS : POLL_INTERVAL_MS);
}

function schedulePoll(delay) {
  clearTimeout(pollTimer);
  pollTimer = setTimeout(pollPage, delay);
}

if (document.getElementById("tabs")) {
  schedulePoll(POLL_INTERVAL_MS);
  document.addEventListener("visibilitychange", () => document.hidden || schedulePoll(0));
}
