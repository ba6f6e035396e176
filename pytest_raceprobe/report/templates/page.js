"use strict";

const byId = (id) => document.getElementById(id);
const list = byId("tests");
const fields = { q: byId("filter"), show: byId("show"), sort: byId("sort") };
const toolbar = document.querySelector(".toolbar");
const switches = [...document.querySelectorAll("button[name]")];
const tests = [...list.children];
const FILTERS = ["q", "show", "kind", "cell"];
const SEARCHED = ".standing, .title, h2, pre, .collectives, .remarks dd:not(.copyable)";

const TRIALS = {
  ".": ["natural", "natural, passed"],
  ",": ["provoked", "provoked, passed"],
  F: ["natural-failed", "natural, failed"],
  f: ["provoked-failed", "provoked, failed"],
  t: ["timing", "timing"],
};

// The address holds the filters, the order and the open tests, so links, reload and Back work.
let state = new URLSearchParams();
let sortedBy = "";
let lastChanged = "";

function change(key, edit) {
  edit();
  // One step of Back undoes a whole search, not one letter of it.
  history[key === "q" && lastChanged === "q" ? "replaceState" : "pushState"](null, "", `#${state}`);
  lastChanged = key;
  draw();
}

function choose(key, value) {
  const place = value || key === "sort" ? null : placeInSight();
  change(key, () => (value ? state.set(key, value) : state.delete(key)));
  scrollToResults(place);
}

function readAddress() {
  state = new URLSearchParams(location.hash.slice(1));
  lastChanged = "";
  for (const test of tests) test.open = state.has("test", test.dataset.name);
  draw();
  goToSelection();
}

// A long page can be used before it has loaded, and what was done to it by then wins.
function start() {
  state = new URLSearchParams(location.hash.slice(1));
  const used = Object.entries(fields).filter(([, field]) => field.value);
  const opened = tests.filter((test) => test.open && !state.has("test", test.dataset.name));
  for (const [key, field] of used) state.set(key, field.value);
  for (const test of opened) state.append("test", test.dataset.name);
  if (opened.length) state.delete("finding");
  for (const button of switches) button.disabled = false;
  if (used.length || opened.length) history.replaceState(null, "", `#${state}`);
  for (const test of tests) test.open = state.has("test", test.dataset.name);
  draw();
  if (!used.length && !opened.length && !toolbar.matches(":focus-within")) goToSelection();
}

// What the address leads to, and what to say if that isn't just what it names.
function selection() {
  const name = state.getAll("test").at(-1);
  const test = tests.find((one) => one.dataset.name === name);
  if (!test) return { notice: name && `The link names a test that this report doesn't have: ${name}` };
  if (!state.has("finding")) return { test };
  // A finding of this run comes before the record of an earlier one.
  const cards = [...test.querySelectorAll(".finding"), ...test.querySelectorAll(".earlier")];
  const id = state.get("finding");
  const like = state.get("like");
  const alike = cards.filter(({ dataset }) => like && (like.startsWith(dataset.like) || dataset.like.startsWith(like)));
  const named = cards.filter((one) => one.dataset.id === id || one.dataset.ids.split(" ").includes(id));
  // In old reports an id holds a line's number, which an edit may have given to another finding.
  const card = named.find((one) => alike.includes(one)) ?? (alike.length ? null : named[0]);
  if (card) return { test, card };
  const current = alike.filter((one) => one.matches(".finding"));
  const candidates = current.length ? current : alike;
  if (candidates.length === 1) return { test, card: candidates[0], notice: "The link is from another run. This is the same failure, but for its line numbers." };
  const notice = candidates.length
    ? "The link is from another run, and fits more than one of these findings."
    : "The linked finding isn't among this run's, and the report has no earlier run that tells what became of it.";
  return { test, notice };
}

function goToSelection() {
  const { test, card, notice } = selection();
  if (test) (card ?? test.firstElementChild).focus({ preventScroll: true });
  if (test || notice) scrollToTopOf(card ?? test ?? byId("absent"));
}

// The open test that is being read, or its linked finding. One that was opened earlier is neither.
function placeInSight() {
  const { test, card } = selection();
  const box = test?.getBoundingClientRect();
  return test && !test.hidden && box.bottom > 0 && box.top < innerHeight ? (card ?? test) : null;
}

// Stay at that place when a filter is taken away. Otherwise the list starts anew.
function scrollToResults(place) {
  if (place) scrollToTopOf(place);
  else if (roomAbove(list.parentNode) < 0) scrollToTopOf(list.parentNode);
}

// The toolbar sticks to the top of the window, and below it the row of a linked finding's test.
function roomAbove(element) {
  const row = element.closest(".test:has(.selected) > .body")?.previousElementSibling;
  const covers = [toolbar, row].filter((one) => one && getComputedStyle(one).position === "sticky");
  return covers.reduce((room, one) => room - one.offsetHeight, element.getBoundingClientRect().top);
}

function scrollToTopOf(element) {
  scrollBy(0, roomAbove(element) - (element.matches(".test") ? 0 : 8));
}

function uncoverFocus({ target }) {
  if (target.matches(":focus-visible") && roomAbove(target) < 0) scrollToTopOf(target);
}

// A traceback writes `"a.py", line 7` for what people also write as a.py:7.
function searchable(text) {
  return text.replace(/", line (\d+)/g, ":$1").replace(/[\s"]+/g, " ").trim();
}

// A part's data-words are what else people call it, such as "deadlock" for a hang.
function textOf(test) {
  const withWords = (part) => `${part.textContent} ${part.dataset.words ?? ""}`;
  test.searched ??= searchable([...test.querySelectorAll(SEARCHED)].map(withWords).join(" "));
  return test.searched;
}

// A word must begin one of the text's, so "hang" misses "change", and "error" finds "KeyError".
function has(test, word) {
  const text = textOf(test);
  const isInWord = (at) => /\p{L}\p{Ll}|\p{Lu}{2}(?!\p{Ll})/uy.test(text.slice(at - 1, at + 2));
  const matches = text.matchAll(new RegExp(word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "gi"));
  for (const { index } of matches) if (!index || word.includes(" ") || !isInWord(index)) return true;
  return false;
}

function draw() {
  const get = (key) => state.get(key) ?? "";
  for (const [key, field] of Object.entries(fields)) {
    if (field.value !== get(key)) field.value = get(key);
  }
  for (const button of switches) button.ariaPressed = get(button.name) === button.value;
  if (get("cell") && byId("grid")) byId("grid").open = true;
  // Pasted error text is looked for whole. If no test has it, each word is looked for.
  const phrase = searchable(get("q"));
  const words = !phrase ? [] : tests.some((test) => has(test, phrase)) ? [phrase] : phrase.split(" ");
  for (const test of tests) {
    if (test.open) drawStrip(test);
    test.hidden = !(
      ["kind", "cell"].every((key) => !get(key) || test.dataset[key] === get(key)) &&
      (!get("show") || test.dataset.tags.split(" ").includes(get("show"))) &&
      words.every((word) => has(test, word))
    );
  }
  const shown = tests.filter((test) => !test.hidden).length;
  byId("shown").value = `${shown} of ${tests.length}`;
  byId("nothing").hidden = shown > 0;
  byId("clear").hidden = !FILTERS.some(get);
  if (sortedBy !== get("sort")) sort((sortedBy = get("sort")));
  drawSelection();
}

function drawSelection() {
  const { test, card, notice } = selection();
  list.querySelector(".selected")?.classList.remove("selected");
  card?.classList.add("selected");
  const absent = Object.assign(byId("absent"), { hidden: !notice, textContent: notice ?? "" });
  if (card) card.prepend(absent);
  else if (test) test.lastElementChild.prepend(absent);
  else toolbar.after(absent);
}

function sort(key) {
  const sorted = [...tests];
  const collator = new Intl.Collator("en", { numeric: true });
  const isOld = (test) => test.matches(".absent");
  if (key === "name") sorted.sort((a, b) => collator.compare(a.dataset.name, b.dataset.name));
  else if (key) sorted.sort((a, b) => b.dataset[key] - a.dataset[key]);
  list.replaceChildren(...sorted.sort((a, b) => isOld(a) - isOld(b)));
}

function noteToggle({ target: test }) {
  if (!test.matches(".test") || test.open === state.has("test", test.dataset.name)) return;
  change("test", () => {
    state[test.open ? "append" : "delete"]("test", test.dataset.name);
    for (const key of ["finding", "like"]) state.delete(key);
  });
}

function clearFilters() {
  const place = placeInSight();
  change("", () => FILTERS.forEach((key) => state.delete(key)));
  fields.q.focus({ preventScroll: true }); // the button has just hidden itself
  scrollToResults(place);
}

// A link within the page keeps the order, and the filters unless they hide its test.
function followLink(event) {
  const link = event.target.closest('a[href^="#"]');
  if (!link || event.button || event.ctrlKey || event.metaKey || event.shiftKey) return;
  const target = new URLSearchParams(link.hash.slice(1));
  const isShown = tests.some((test) => test.dataset.name === target.get("test") && !test.hidden);
  const kept = ["sort", ...(isShown ? FILTERS : [])].filter((key) => state.get(key));
  for (const key of kept) target.set(key, state.get(key));
  event.preventDefault();
  location.assign(kept.length ? `#${target}` : link.hash);
}

function mark(className, title = "") {
  return Object.assign(document.createElement("i"), { className, title });
}

// Drawn when a test is opened: every trial of 2,000 tests would be millions of elements.
function drawStrip(test) {
  const strip = test.querySelector(".strip:empty");
  if (!strip) return;
  const trials = [...strip.dataset.strip].filter((code) => code in TRIALS);
  strip.classList.toggle("dense", trials.length > 600);
  strip.append(...trials.map((code, i) => mark(TRIALS[code][0], `trial ${i + 1}: ${TRIALS[code][1]}`)));
  const legend = Object.assign(document.createElement("p"), { className: "legend" });
  for (const [code, [className, meaning]] of Object.entries(TRIALS)) {
    if (trials.includes(code)) legend.appendChild(document.createElement("span")).append(mark(className), meaning);
  }
  strip.after(legend);
}

async function copy(button) {
  const code = button.previousElementSibling;
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    // Pages served over plain HTTP have no clipboard API.
    getSelection().selectAllChildren(code);
    button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl-C";
  }
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

for (const [key, field] of Object.entries(fields)) {
  field.addEventListener("input", () => choose(key, field.value));
}
for (const button of switches) {
  button.onclick = () => choose(button.name, state.get(button.name) === button.value ? "" : button.value);
}
byId("clear").onclick = clearFilters;
list.addEventListener("toggle", noteToggle, true);
list.addEventListener("click", (event) => {
  if (event.target.matches(".copy")) copy(event.target);
});
list.addEventListener("focusin", uncoverFocus);
new ResizeObserver(() => list.style.setProperty("--toolbar", `${toolbar.offsetHeight}px`)).observe(toolbar);
addEventListener("click", followLink);
addEventListener("popstate", readAddress);
start();
