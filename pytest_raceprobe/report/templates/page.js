"use strict";

const byId = (id) => document.getElementById(id);
const list = byId("tests");
const fields = { q: byId("filter"), show: byId("show"), sort: byId("sort") };
const switches = [...document.querySelectorAll("button[name]")];
const tests = [...list.children];
const FILTERS = ["q", "show", "kind", "cell"];
const SEARCHED = ".title, h2, pre, .collectives, .remarks dd:not(.copyable)";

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
  change(key, () => (value ? state.set(key, value) : state.delete(key)));
  if (!value) scrollToSelection();
}

function readAddress() {
  state = new URLSearchParams(location.hash.slice(1));
  lastChanged = "";
  for (const test of tests) test.open = state.has("test", test.dataset.name);
  draw();
  scrollToSelection();
}

function selection() {
  const name = state.getAll("test").at(-1);
  const test = tests.find((one) => one.dataset.name === name);
  if (!test || !state.has("finding")) return test;
  return [...test.querySelectorAll(".finding")].find((one) => one.dataset.id === state.get("finding"));
}

function scrollToSelection() {
  selection()?.scrollIntoView();
}

// A traceback writes `"a.py", line 7` for what people also write as a.py:7.
function searchable(text) {
  return text.toLowerCase().replace(/", line (\d+)/g, ":$1").replace(/[\s"]+/g, " ").trim();
}

function textOf(test) {
  test.searched ??= searchable([...test.querySelectorAll(SEARCHED)].map((part) => part.textContent).join(" "));
  return test.searched;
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
  const words = !phrase ? [] : tests.some((test) => textOf(test).includes(phrase)) ? [phrase] : phrase.split(" ");
  for (const test of tests) {
    if (test.open) drawStrip(test);
    test.hidden = !(
      ["kind", "cell"].every((key) => !get(key) || test.dataset[key] === get(key)) &&
      (!get("show") || test.dataset.tags.split(" ").includes(get("show"))) &&
      words.every((word) => textOf(test).includes(word))
    );
  }
  const shown = tests.filter((test) => !test.hidden).length;
  byId("shown").value = `${shown} of ${tests.length}`;
  byId("nothing").hidden = shown > 0;
  byId("clear").hidden = !FILTERS.some(get);
  byId("absent").hidden = !state.has("test") || Boolean(selection());
  list.querySelector(".selected")?.classList.remove("selected");
  if (state.has("finding")) selection()?.classList.add("selected");
  if (sortedBy !== get("sort")) sort((sortedBy = get("sort")));
}

function sort(key) {
  const sorted = [...tests];
  const collator = new Intl.Collator("en", { numeric: true });
  if (key === "name") sorted.sort((a, b) => collator.compare(a.dataset.name, b.dataset.name));
  else if (key) sorted.sort((a, b) => b.dataset[key] - a.dataset[key]);
  list.replaceChildren(...sorted);
}

function noteToggle({ target: test }) {
  if (!test.matches(".test") || test.open === state.has("test", test.dataset.name)) return;
  change("test", () => {
    state[test.open ? "append" : "delete"]("test", test.dataset.name);
    state.delete("finding");
  });
}

function clearFilters() {
  change("", () => FILTERS.forEach((key) => state.delete(key)));
  fields.q.focus(); // the button has just hidden itself
  scrollToSelection();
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
    if (trials.includes(code)) legend.append(mark(className), `${meaning} `);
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

function switchTheme() {
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.style.colorScheme = (root.style.colorScheme || system) === "dark" ? "light" : "dark";
}

for (const [key, field] of Object.entries(fields)) {
  field.addEventListener("input", () => choose(key, field.value));
}
for (const button of switches) {
  button.onclick = () => choose(button.name, state.get(button.name) === button.value ? "" : button.value);
}
byId("clear").onclick = clearFilters;
byId("theme").onclick = switchTheme;
list.addEventListener("toggle", noteToggle, true);
list.addEventListener("click", (event) => {
  if (event.target.matches(".copy")) copy(event.target);
});
addEventListener("popstate", readAddress);
readAddress();
