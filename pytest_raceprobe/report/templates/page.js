"use strict";

const list = document.getElementById("tests");
const filter = document.getElementById("filter");
const show = document.getElementById("show");
const sort = document.getElementById("sort");
const cells = [...document.querySelectorAll("#grid button")];
const tests = [...list.children].map((element) => ({
  element,
  name: element.querySelector(".name").textContent,
  text: element.querySelector(".title").textContent.toLowerCase(),
  tags: element.dataset.tags.split(" "),
}));

const TRIALS = {
  ".": ["natural", "natural, passed"],
  ",": ["provoked", "provoked, passed"],
  F: ["natural-failed", "natural, failed"],
  f: ["provoked-failed", "provoked, failed"],
  t: ["timing", "timing"],
};

function applyFilters() {
  const wanted = filter.value.toLowerCase().split(/\s+/);
  const cell = cells.find((button) => button.getAttribute("aria-pressed") === "true");
  let shown = 0;
  for (const { element, text, tags } of tests) {
    const matches =
      wanted.every((word) => text.includes(word)) &&
      (!show.value || tags.includes(show.value)) &&
      (!cell || cell.dataset.cell === element.dataset.cell);
    element.hidden = !matches;
    shown += matches;
  }
  document.getElementById("shown").value = `${shown} of ${tests.length} shown`;
  document.getElementById("nothing").hidden = shown > 0;
}

function applySort() {
  const key = sort.value;
  const sorted = [...tests];
  if (key === "name") {
    const collator = new Intl.Collator("en", { numeric: true });
    sorted.sort((a, b) => collator.compare(a.name, b.name));
  } else if (key !== "rank") {
    sorted.sort((a, b) => b.element.dataset[key] - a.element.dataset[key]);
  }
  list.replaceChildren(...sorted.map((test) => test.element));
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

function pressCell(pressed) {
  for (const button of cells) {
    const on = button === pressed && button.getAttribute("aria-pressed") !== "true";
    button.setAttribute("aria-pressed", on);
  }
  applyFilters();
}

function switchTheme() {
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.style.colorScheme = (root.style.colorScheme || system) === "dark" ? "light" : "dark";
}

filter.addEventListener("input", applyFilters);
show.addEventListener("change", applyFilters);
sort.addEventListener("change", applySort);
document.getElementById("theme").addEventListener("click", switchTheme);
for (const button of cells) button.addEventListener("click", () => pressCell(button));
list.addEventListener("toggle", (event) => drawStrip(event.target), true);
list.addEventListener("click", (event) => {
  if (event.target.matches(".copy")) copy(event.target);
});
list.querySelectorAll(".test[open]").forEach(drawStrip);
applyFilters();
