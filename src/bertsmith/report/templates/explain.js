"use strict";
const byId = id => document.getElementById(id);
const {tokens, examples, layers, heads, attention} = JSON.parse(byId("data").textContent);
const range = count => [...Array(count).keys()];

// Strings become text nodes, so markup in them is never read as markup.
function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), {className});
  made.append(...children);
  return made;
}

let drawn = -1;
function drawExample() {
  drawn = (drawn + 1) % examples.length;
  byId("example").replaceChildren(...tokens.map((token, position) => {
    const [fate, seen] = examples[drawn][position] ?? ["", token];
    const under = [fate || "\u00a0", fate ? `→ ${token}` : "\u00a0"].map(text => element("small", "", text));
    return element("div", `card ${fate}`, element("b", "", seen), ...under);
  }));
  byId("drawn").textContent = `${drawn + 1} of ${examples.length}`;
}
byId("draw").addEventListener("click", drawExample);
drawExample();

const size = tokens.length, bytes = atob(attention), ROW = 24;
const weightOf = (layer, head, from, to) =>
  (bytes.charCodeAt(((layer * heads + head) * size + from) * size + to) / 255) ** 2;
const accent = () => getComputedStyle(document.body).getPropertyValue("--accent");
let held = null, pointed = null;

function drawAttention() {
  const layer = byId("layer").selectedIndex, head = byId("head").selectedIndex, focus = pointed ?? held;
  const shown = head < heads ? [head] : range(heads);
  const weight = (from, to) => shown.reduce((sum, one) => sum + weightOf(layer, one, from, to), 0) / shown.length;
  const canvas = byId("lines"), width = canvas.clientWidth, pen = canvas.getContext("2d");
  canvas.style.height = `${size * ROW}px`;
  [canvas.width, canvas.height] = [width * devicePixelRatio, size * ROW * devicePixelRatio];
  pen.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(pen, {strokeStyle: accent(), lineWidth: 2});
  for (const from of focus === null ? range(size) : [focus]) {
    for (const to of range(size)) {
      if (weight(from, to) < 0.005) continue;
      pen.globalAlpha = weight(from, to) ** (focus === null ? 1 : 0.6);
      pen.beginPath();
      pen.moveTo(0, (from + 0.5) * ROW);
      pen.lineTo(width, (to + 0.5) * ROW);
      pen.stroke();
    }
  }
  tokens.forEach((token, position) => {
    const share = focus === null ? 0 : weight(focus, position), row = byId("to").children[position];
    row.style.setProperty("--share", `${60 * share}%`);
    row.replaceChildren(element("small", "", share >= 0.005 ? `${Math.round(100 * share)}%` : ""), token);
    byId("from").children[position].classList.toggle("on", position === focus);
  });
  // On a long text, the tokens that one looks at may be off the screen. This line stays on it.
  const targets = focus === null ? [] : range(size).sort((a, b) => weight(focus, b) - weight(focus, a)).slice(0, 4);
  const listed = targets.map(to => `${tokens[to]} (at ${to}) ${Math.round(100 * weight(focus, to))}%`).join(", ");
  byId("strongest-targets").textContent = focus === null ? "Choose a token on the left." : `${tokens[focus]} looks most at ${listed}`;
  byId("overview").querySelectorAll("button").forEach((button, index) => {
    button.setAttribute("aria-pressed", Math.floor(index / heads) === layer && shown.includes(index % heads));
  });
}

function square(layer, head) {
  const canvas = Object.assign(element("canvas", ""), {width: size, height: size}), pen = canvas.getContext("2d");
  const image = pen.createImageData(size, size);
  for (let cell = 0; cell < size * size; cell++) {
    image.data[4 * cell + 3] = bytes.charCodeAt((layer * heads + head) * size * size + cell);
  }
  pen.putImageData(image, 0, 0);
  Object.assign(pen, {globalCompositeOperation: "source-in", fillStyle: accent()});
  pen.fillRect(0, 0, size, size);
  canvas.style.imageRendering = size <= 32 ? "pixelated" : "auto";
  const button = Object.assign(element("button", "", canvas), {title: `Layer ${layer + 1}, head ${head + 1}`});
  button.addEventListener("click", () => {
    [byId("layer").selectedIndex, byId("head").selectedIndex] = [layer, head];
    drawAttention();
  });
  return button;
}

function drawOverview() {
  const number = n => element("span", "", String(n + 1));
  byId("overview").style.gridTemplateColumns = `1.2rem repeat(${heads}, minmax(0, 7rem))`;
  byId("overview").replaceChildren(element("span", ""), ...range(heads).map(number),
    ...range(layers).flatMap(layer => [number(layer), ...range(heads).map(head => square(layer, head))]));
  drawAttention();
}

byId("layer").append(...range(layers).map(n => new Option(n + 1)));
byId("head").append(...range(heads).map(n => new Option(n + 1)), new Option("mean of all"));
tokens.forEach((token, position) => {
  const button = element("button", "", token);
  const on = (event, action) => button.addEventListener(event, () => { action(); drawAttention(); });
  on("mouseenter", () => { pointed = position; });
  on("mouseleave", () => { pointed = null; });
  on("click", () => { held = held === position ? null : position; });
  byId("from").append(button);
  byId("to").append(element("div", ""));
});
for (const id of ["layer", "head"]) byId(id).addEventListener("change", drawAttention);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawOverview);
drawOverview();
