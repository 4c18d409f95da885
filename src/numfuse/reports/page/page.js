"use strict";
const { kernels, python, stages, files } = JSON.parse(document.getElementById("data").textContent);
const MOST_LINKED_LINES = 20000;
const one = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];
// The chosen source line, as "file number:line number", and the chosen kernel's name.
// A line that runs in Python may have no kernel.
const chosen = { line: null, kernel: null };

function element(tag, text) {
  return Object.assign(document.createElement(tag), { textContent: text });
}

function kernelsOf(line) {
  const names = Object.keys(kernels).filter((name) => line in kernels[name].lines);
  return names.sort((a, b) => kernels[b].lines[line] - kernels[a].lines[line]);
}

// scrollIntoView would also move a notebook that is around the page.
function reveal(target) {
  const pane = target?.closest(".scroll");
  if (!pane) return;
  const outer = pane.getBoundingClientRect(), inner = target.getBoundingClientRect();
  if (inner.top < outer.top + 24 || inner.bottom > outer.bottom) {
    pane.scrollTop += inner.top - outer.top - Math.max((outer.height - inner.height) / 2, 0);
  }
  if (target instanceof SVGElement && (inner.left < outer.left || inner.right > outer.right)) {
    pane.scrollLeft += inner.left - outer.left - (outer.width - inner.width) / 2;
  }
}

function described(name, { title, facts, reasons, inputs = [] }) {
  const heading = element("h3", title);
  heading.prepend(element("b", name));
  const reads = inputs.length ? [`reads ${inputs.join(", ")}`] : [];
  return [
    heading,
    ...facts.map((text) => element("span", text)),
    ...[...reads, ...reasons].map((text) => element("p", text)),
  ];
}

function showDetails() {
  one("#details").replaceChildren(
    ...(chosen.line in python ? described("Python", python[chosen.line]) : []),
    ...(chosen.kernel ? described(chosen.kernel, kernels[chosen.kernel]) : []),
  );
}

function refresh() {
  const related = new Set(chosen.line ? kernelsOf(chosen.line) : []);
  for (const item of all("[data-kernel]")) {
    item.classList.toggle("chosen", item.dataset.kernel === chosen.kernel);
    item.classList.toggle("related", related.has(item.dataset.kernel));
    if (item.matches("tr")) item.hidden = Boolean(chosen.line) && !related.has(item.dataset.kernel);
  }
  for (const item of all("[data-line]")) {
    item.classList.toggle("chosen", item.dataset.line === chosen.line);
    item.classList.toggle("related", item.dataset.line in (kernels[chosen.kernel]?.lines ?? {}));
  }
  // Marks overlap, and the last is on top.
  for (const mark of [...all("#roofline .related"), ...all("#roofline .chosen")]) mark.parentNode.append(mark);
  const [file, number] = chosen.line?.split(":") ?? [];
  one("#scope").textContent = chosen.line ? `${related.size} for ${files[file]}:${number}` : "The slowest first.";
  one("#everything").hidden = !chosen.line;
  showDetails();
  for (const pane of all(".scroll")) {
    reveal(pane.querySelector(".chosen") ?? pane.querySelector(".related"));
  }
}

function chooseKernel(name) {
  if (!(chosen.line in kernels[name].lines)) chosen.line = null;
  chosen.kernel = name;
  refresh();
}

function chooseLine(line) {
  Object.assign(chosen, { line, kernel: kernelsOf(line)[0] });
  refresh();
}

// A stage's lines end in a comment that names their source line or their kernel.
function showStage(text) {
  const lines = text.split("\n"), pane = one("#stage pre"), rows = new DocumentFragment();
  const known = new Set(all("#source [data-line]").map((item) => item.dataset.line));
  for (const line of lines.length > MOST_LINKED_LINES ? [text] : lines) {
    const row = rows.appendChild(element("div", line || " "));
    const [, name, number] = line.slice(-300).match(/ {2}# (.+?)(?::(\d+))?$/) ?? [];
    const place = `${files.indexOf(name)}:${number}`;
    if (known.has(place)) row.dataset.line = place;
    else if (Object.hasOwn(kernels, name)) row.dataset.kernel = name;
  }
  pane.replaceChildren(rows);
  pane.scrollTo(0, 0);
}

function showView(tab) {
  for (const other of all("[role=tab]")) other.ariaSelected = other === tab;
  for (const view of all(".view")) view.hidden = view.id !== tab.dataset.view;
  if (tab.dataset.stage) showStage(stages[tab.dataset.stage]);
  refresh();
}

function zoom(factor) {
  const svg = one("#fusion svg");
  svg.style.width = `${svg.getBoundingClientRect().width * factor}px`;
  refresh();
}

function activate({ target }) {
  const item = target.closest("[data-line], [data-kernel], [data-view], [data-zoom], #everything");
  if (!item) return;
  if (item.dataset.line) chooseLine(item.dataset.line);
  else if (item.dataset.kernel) chooseKernel(item.dataset.kernel);
  else if (item.dataset.view) showView(item);
  else if (item.dataset.zoom) zoom(Number(item.dataset.zoom));
  else {
    chosen.line = null;
    refresh();
  }
}

for (const mark of all("svg g[id]")) {
  const name = mark.id.match(/^(?:graph|roofline|buffer\d+)-(\w+)$/)?.[1];
  if (!Object.hasOwn(kernels, name)) continue;
  mark.dataset.kernel = name;
  const tip = document.createElementNS(mark.namespaceURI, "title");
  tip.textContent = `${name}: ${kernels[name].title}`;
  mark.querySelector("title")?.remove();
  mark.prepend(tip);
}
document.addEventListener("click", activate);
document.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.target.matches("button")) activate(event);
  if (event.key === "Escape") one("#everything").click();
});
chosen.kernel = one("tr[data-kernel]")?.dataset.kernel ?? Object.keys(kernels)[0];
const costliest = one(".cause[data-line]");
if (costliest && !chosen.kernel) chosen.line = costliest.dataset.line;
showView(one("[role=tab]"));
