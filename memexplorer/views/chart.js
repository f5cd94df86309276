// The lifetime chart, for the dashboard and the HTML export. views/scene.py makes its data.
const SVG = "http://www.w3.org/2000/svg";
const LEFT = 54, RIGHT = 6, STRIP = 22, TOP = 44, BOTTOM = 334, HEIGHT = 354, LETTER = 6.4;

// Users' text only ever becomes a text node.
function add(parent, tag, attributes = {}, text = "") {
  const isDrawn = tag === "svg" || parent.namespaceURI === SVG;
  const element = isDrawn ? document.createElementNS(SVG, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function sizeText(size) {
  const power = Math.max(Math.floor(Math.log2((size || 1) / 1023.5) / 10) + 1, 0);
  const value = size / 1024 ** power;
  const unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power];
  return `${value >= 99.95 ? Math.round(value) : +value.toPrecision(3)} ${unit}`;
}

// With enough digits to tell it from a time that is `gap` away.
function timeText(seconds, gap) {
  const [unit, name] = seconds >= 120 && gap >= 6 ? [60, "min"] : seconds >= 0.995 ? [1, "s"] : [1e-3, "ms"];
  const digits = Math.min(Math.max(Math.ceil(-Math.log10(gap / unit || 1)), 0), 7);
  return seconds ? `${+(seconds / unit).toFixed(digits || +(seconds / unit < 10))} ${name}` : "0 s";
}

function clipped(text, pixels) {
  const most = Math.floor(pixels / LETTER);
  return text.length <= most ? text : most < 4 ? "" : `${text.slice(0, most - 1)}…`;
}

// The index of the last of some sorted values that is not above this one.
function indexOf(values, value) {
  let low = 0, high = values.length - 1;
  while (low < high) {
    const middle = (low + high + 1) >> 1;
    if (values[middle] <= value) low = middle;
    else high = middle - 1;
  }
  return low;
}

function across(from, to, value) {
  const i = Math.min(indexOf(from, value), from.length - 2);
  const share = Math.min(Math.max((value - from[i]) / (from[i + 1] - from[i] || 1), 0), 1);
  return to[i] + share * (to[i + 1] - to[i]);
}

// The bands from the bottom up, each with its size, idle part and base at every moment.
function stacked(scene, colours) {
  const count = scene.x.length;
  const expanded = (changes) => {
    const values = new Float64Array(count);
    for (let i = 0; i < changes.length; i += 2) values.fill(changes[i + 1], changes[i], changes[i + 2]);
    return values;
  };
  const above = [["cached", "cached"], ["outside", "outside pool"]].map(([word, name]) => ({
    key: "", name, kind: "above", colour: colours[word], size: scene[word], idle: [],
  }));
  let level = new Float64Array(count);
  return (scene.layers ??= [...scene.bands, ...above].filter((band) => band.size.length).map((band) => {
    const [base, size] = [level, expanded(band.size)];
    level = base.map((below, i) => below + size[i]);
    return { ...band, base, size, idle: expanded(band.idle) };
  }));
}

// A path around what lies between two step curves, leaving out where they meet.
function outline(edges, first, last, lower, upper) {
  let path = "";
  for (let start = first; start <= last; start++) {
    if (lower(start) === upper(start)) continue;
    let end = start;
    while (end < last && lower(end + 1) !== upper(end + 1)) end++;
    path += `M${edges[start]} ${lower(start)}V${upper(start)}`;
    for (let i = start + 1; i <= end; i++) if (upper(i) !== upper(i - 1)) path += `H${edges[i]}V${upper(i)}`;
    path += `H${edges[end + 1]}V${lower(end)}`;
    for (let i = end - 1; i >= start; i--) if (lower(i) !== lower(i + 1)) path += `H${edges[i + 1]}V${lower(i)}`;
    path += `H${edges[start]}Z`;
    start = end;
  }
  return path;
}

// The widest box inside a band that has this height.
function roomIn(edges, first, last, lower, upper, height) {
  let best = { width: 0 }, start = first, top = -Infinity, bottom = Infinity;
  for (let i = first; i <= last; i++) {
    if (edges[i + 1] === edges[i]) continue;
    if (Math.min(bottom, lower(i)) - Math.max(top, upper(i)) < height) [start, top, bottom] = [i, -Infinity, Infinity];
    [top, bottom] = [Math.max(top, upper(i)), Math.min(bottom, lower(i))];
    const width = edges[i + 1] - edges[start];
    if (bottom - top >= height && width > best.width) best = { x: edges[start], y: (top + bottom) / 2, width };
  }
  return best;
}

// Where things are, for the present data, zoom and width.
function layout({ whole, closer, zoom, plan }, width) {
  const { knots } = whole;
  const placeOf = (time) => across(knots.t, knots.x, time);
  const [from, to] = zoom ? zoom.map(placeOf) : [knots.x[0], knots.x.at(-1)];
  const isCloser = zoom && closer?.space === whole.space && `${closer.zoom}` === `${zoom}`;
  const scene = isCloser ? closer : whole, right = width - RIGHT;
  const scale = (right - LEFT) / (to - from || 1);
  const px = (place) => +Math.min(Math.max(LEFT + (place - from) * scale, LEFT), right).toFixed(1);
  const [first, last] = [from, to].map((place) => indexOf(scene.x, place));
  const layers = stacked(scene, whole.colours), top = layers.at(-1);
  let peak = first, high = 1024;
  for (let i = first; i <= last; i++) {
    if (scene.live[i] > scene.live[peak]) peak = i;
    high = Math.max(high, scene.live[i], top ? top.base[i] + top.size[i] : 0);
  }
  const isSeen = (time) => from <= placeOf(time) && placeOf(time) <= to;
  const failures = whole.failures.filter(([time]) => isSeen(time));
  const cells = whole.cells.filter(({ x }) => x[1] > from && x[0] < to);
  const marks = [whole.limit, plan?.budget, ...cells.map((cell) => cell.limit)];
  marks.push(...failures.map(([, live, asked]) => live + asked));
  // A mark far above would flatten the rest, so it is only named at the edge.
  high = Math.max(high, ...marks.filter((size) => size && size <= 4 * high)) * 1.02;
  const py = (size) => +(BOTTOM - Math.min(size / high, 1) * (BOTTOM - TOP)).toFixed(1);
  const edges = [...scene.x.map(px), right];
  const placeAt = (x) => from + (Math.min(Math.max(x, LEFT), right) - LEFT) / scale;
  const timeAt = (x) => Math.round(across(knots.x, knots.t, placeAt(x)));
  const secondsAt = (x) => across(knots.x, knots.seconds, placeAt(x));
  const view = { scene, layers, first, last, peak, high, right, edges, cells, failures, isSeen };
  return { ...view, px, py, xOf: (time) => px(placeOf(time)), timeAt, secondsAt };
}

function drawAxes(svg, { high, right, cells, px, py, secondsAt }, picked) {
  const step = 2 ** Math.ceil(Math.log2(high / 6));
  for (let size = 0; size <= high; size += step) {
    add(svg, "line", { x1: LEFT, x2: right, y1: py(size), y2: py(size), class: "mx-rule" });
    add(svg, "text", { x: LEFT - 5, y: py(size) + 4, "text-anchor": "end", class: "mx-dim" }, sizeText(size));
  }
  let free = 0;
  for (const cell of cells) {
    const [left, end] = cell.x.map(px), width = Math.max(end - left, 1), title = cell.title.replace(/^In/, "");
    const kind = `mx-cell${cell.t === picked ? " mx-on" : ""}`;
    add(svg, "rect", { x: left, width, y: 1, height: STRIP - 2, rx: 2, class: kind, "data-title": cell.title });
    const isRoomy = width > (cell.title.length + 5) * LETTER;
    const text = isRoomy ? clipped(`${cell.title} ${cell.line}`, width - 6) : clipped(title, 60);
    if (left < free || left + text.length * LETTER > right + RIGHT) continue;
    const label = add(svg, "text", { x: left + 3 * isRoomy, y: 15 }, text.slice(0, cell.title.length));
    add(label, "tspan", { opacity: 0.6 }, text.slice(cell.title.length));
    free = isRoomy ? end : left + text.length * LETTER;
  }
  // Time does not run evenly, so the ticks are where cells start, unless few are in sight.
  const even = Array.from({ length: 12 }, (_, i) => LEFT + (i * (right - LEFT)) / 12);
  const ticks = [];
  for (const x of cells.length > 2 ? cells.map((cell) => px(cell.x[0])) : even) {
    if (x - (ticks.at(-1) ?? -99) >= 78 && x < right - 50) ticks.push(x);
  }
  ticks.forEach((x, i) => {
    const gaps = [ticks[i - 1], ticks[i + 1]].map((other) => Math.abs(secondsAt(other) - secondsAt(x)));
    add(svg, "line", { x1: x, x2: x, y1: BOTTOM, y2: BOTTOM + 14, class: "mx-rule" });
    const text = timeText(secondsAt(x), Math.min(...gaps.filter(Boolean), 60));
    if (!i || secondsAt(x) > secondsAt(ticks[i - 1])) add(svg, "text", { x: x + 3, y: BOTTOM + 13, class: "mx-dim" }, text);
  });
  add(svg, "text", { x: LEFT - 5, y: BOTTOM + 17, "text-anchor": "end", class: "mx-dim" }, "run time");
}

function drawBands(svg, { scene, layers, first, last, edges, py }, { marked, search }) {
  const id = `mx-${Math.random().toString(36).slice(2)}`, word = (search ?? "").trim().toLowerCase().replaceAll("'", '"');
  const pattern = { id, width: 6, height: 6, patternUnits: "userSpaceOnUse", patternTransform: "rotate(45)" };
  add(add(svg, "pattern", pattern), "line", { x1: 3, x2: 3, y2: 6, class: "mx-hatch" });
  const labels = [];
  for (const { key, name, kind, colour, base, size, idle } of layers) {
    const isFaded = word ? !name.toLowerCase().includes(word) : marked && key !== marked;
    const group = add(svg, "g", { class: isFaded ? "mx-faded" : "", "data-name": name });
    const [lower, upper] = [(i) => py(base[i]), (i) => py(base[i] + Math.max(size[i], 0))];
    const paint = { fill: colour, "fill-opacity": kind === "above" ? 0.35 : 1 };
    // An edge in the ground's colour would wipe out a temporary that is a hairline.
    const edge = kind === "temporary" ? { stroke: colour, "stroke-width": 0.6 } : { class: "mx-band" };
    add(group, "path", { d: outline(edges, first, last, lower, upper), ...paint, ...edge });
    const hatched = outline(edges, first, last, lower, (i) => py(base[i] + idle[i]));
    if (hatched) add(group, "path", { d: hatched, fill: `url(#${id})`, class: "mx-idle" });
    const [tall, low] = [24, 11].map((height) => roomIn(edges, first, last, lower, upper, height));
    const room = tall.width >= Math.min(name.length * LETTER + 8, low.width) ? tall : low, long = clipped(name, room.width - 8);
    const line = kind === "temporary" ? name.split(" ")[0].replace(/^In/, "") : "";
    const text = long === name || long.length > 9 ? long : line.length * LETTER < room.width - 4 ? line : "";
    const isBare = isFaded || kind === "above", ink = kind === "small" ? "#222" : "#fff";
    const style = isBare ? "opacity:0.65;font-weight:400" : `fill:${ink};stroke:${colour}`;
    if (text) labels.push([{ x: room.x + 4, y: room.y + 4, style, class: "mx-label" }, text]);
  }
  let top = `M${edges[first]} ${py(scene.live[first])}`;
  for (let i = first; i <= last; i++) top += `V${py(scene.live[i])}H${edges[i + 1]}`;
  add(svg, "path", { d: top, fill: "none", stroke: "#858585", "stroke-width": 0.6 });
  for (const [attributes, text] of labels) add(svg, "text", attributes, text);
}

function drawMarks(svg, view, { whole, plan, time, zoom }) {
  const { scene, peak, high, right, edges, cells, px, py, xOf } = view, { colours } = whole;
  const taken = [];
  const note = (x, y, text, colour) => {
    const width = text.length * LETTER, left = Math.min(Math.max(x - width / 2, LEFT + 2), right - width);
    const isFree = (at) => taken.every(([a, b, other]) => b < left || a > left + width || Math.abs(other - at) > 11);
    const at = [y - 6, y + 14, y + 26].find(isFree);
    if (at === undefined) return;
    taken.push([left, left + width, at]);
    add(svg, "text", { x: left, y: at, style: `fill:${colour}`, class: "mx-mark" }, text);
  };
  const notes = [];
  const level = (name, size, colour, [left, end], opacity = 1) => {
    const line = { x1: left, x2: end, y1: py(size), y2: py(size), stroke: colour, "stroke-dasharray": "5 3" };
    if (size <= high) add(svg, "line", { ...line, opacity, "data-mark": name });
    if (opacity === 1) notes.push([left, py(size), `${name} ${sizeText(size)}${size > high ? " ↑" : ""}`, colour]);
  };
  // What is live above the limit is on the host, until the next cell begins.
  const spills = [];
  cells.forEach(({ x, limit, peak, spilled }, i) => {
    const floor = py(limit ?? peak - spilled), end = cells[i + 1] ? px(cells[i + 1].x[0]) : right;
    if (!spilled) return;
    if (spills.at(-1)?.floor === floor && spills.at(-1).end === px(x[0])) spills.at(-1).end = end;
    else spills.push({ left: px(x[0]), end, floor });
  });
  for (const { left, end, floor } of spills) {
    let d = `M${left} ${floor}`;
    for (let i = view.first; i <= view.last; i++) {
      if (edges[i + 1] > left && edges[i] < end) d += `V${Math.min(py(scene.live[i]), floor)}H${Math.min(edges[i + 1], end)}`;
    }
    d += `V${floor}z`;
    add(svg, "path", { d, fill: "var(--mx-ground)", "fill-opacity": 0.45, "pointer-events": "none" });
    add(svg, "path", { d, fill: "none", stroke: colours.spilled, "stroke-width": 1.5, "data-mark": "spilled" });
  }
  // A limit is strong where it was in force. The present one is faint elsewhere, to compare with.
  const stretches = [];
  for (const { limit, x } of [...whole.cells, { limit: whole.limit, x: whole.knots.x.slice(-2) }]) {
    if (stretches.length && stretches.at(-1).limit === limit) stretches.at(-1).x[1] = px(x[1]);
    else stretches.push({ limit, x: x.map(px) });
  }
  if (whole.limit) level("limit", whole.limit, colours.peak, [LEFT, right], 0.3);
  for (const { limit, x } of stretches) if (limit && x[0] < x[1]) level("limit", limit, colours.peak, x);
  if (plan?.budget) level("budget", plan.budget, colours.good, [LEFT, right]);
  const steps = cells.filter(({ count }) => plan?.cells[count] != null).map(({ count, x }) => [...x.map(px), py(plan.cells[count])]);
  const d = steps.map(([from, to, y], i) => `${from - steps[i - 1]?.[1] < 12 ? `H${from}V${y}` : `M${from} ${y}`}H${to}`).join("");
  if (d) add(svg, "path", { d, fill: "none", stroke: "var(--mx-ground)", "stroke-width": 4.5 });
  if (d) add(svg, "path", { d, fill: "none", stroke: "currentColor", "stroke-width": 2, "data-mark": "plan" });
  svg.append(...svg.querySelectorAll(".mx-label"));
  for (const [at, isUp] of whole.copies.filter(([at]) => view.isSeen(at))) {
    add(svg, "path", { d: `M${xOf(at) - 3} ${BOTTOM - 6 * !isUp}h6l-3 ${isUp ? -6 : 6}z`, fill: colours.good });
  }
  if (scene.live[peak]) {
    const [x, y] = [(edges[peak] + edges[peak + 1]) / 2, py(scene.live[peak])];
    add(svg, "circle", { cx: x, cy: y, r: 3.5, fill: colours.peak, "data-mark": "peak" });
    note(x, y, `peak ${zoom ? "here " : ""}${sizeText(scene.live[peak])}`, colours.peak);
  }
  for (const [at, live, asked] of view.failures.slice(-30).reverse()) {
    const [x, y] = [xOf(at), py(live + asked)], stroke = { stroke: colours.peak, fill: "none" };
    add(svg, "path", { d: `M${x} ${py(live)}V${y}`, ...stroke, "stroke-dasharray": "2 2" });
    add(svg, "path", { d: `M${x - 4} ${y - 4}l8 8m0 -8l-8 8`, ...stroke, "stroke-width": 2, "data-mark": "failure" });
    taken.push([x - 5, x + 5, y + 4]);
    note(x, y - 2, asked ? `out of memory: ${sizeText(asked)} more${live + asked > high ? " ↑" : ""}` : "out of memory", colours.peak);
  }
  for (const each of notes) note(...each);
  if (time != null && view.isSeen(time)) {
    add(svg, "line", { x1: xOf(time), x2: xOf(time), y1: STRIP, y2: BOTTOM, stroke: "currentColor" });
  }
}

function drawKey(key, { layers }, { whole, plan }) {
  const entry = (text, background) => add(add(key, "span"), "i", { style: `background:${background}` }).after(text);
  const temporary = layers.find(({ kind }) => kind === "temporary");
  if (temporary) entry("temporaries, by line", temporary.colour);
  if (layers.some(({ idle }) => idle.some(Boolean))) {
    entry("after its last use", "repeating-linear-gradient(135deg,#858585 0 2px,transparent 2px 4px)");
  }
  for (const { name, colour, kind } of layers) if (kind === "above") entry(`${name} (sampled)`, `${colour}80`);
  if (Object.keys(plan?.cells ?? {}).length) entry("each cell's peak with the plan", "linear-gradient(transparent 4px,currentColor 4px 6px,transparent 6px)");
  const spilled = Math.max(0, ...whole.cells.map((cell) => cell.spilled));
  if (spilled) add(key, "span", { style: `color:${whole.colours.spilled}` }, `□ spilled to the host, up to ${sizeText(spilled)}`);
  if (whole.copies.length) add(key, "span", { style: `color:${whole.colours.good}` }, "▲ to GPU ▼ to host");
}

// What is under the pointer. A spike beside it counts, since a spike may be thinner than a pixel.
function hit({ scene, layers, first, last, high, edges, cells, px, timeAt }, x, y) {
  const cell = cells.findLast((each) => px(each.x[0]) <= x) ?? cells[0];
  if (y < STRIP) return { cell };
  const size = ((BOTTOM - y) / (BOTTOM - TOP)) * high, at = (pixel) => Math.min(Math.max(indexOf(edges, pixel), first), last);
  let i = at(x);
  if (scene.live[i] < size) {
    let top = i;
    for (let near = at(x - 3); near <= at(x + 3); near++) if (scene.live[near] > scene.live[top]) top = near;
    if (scene.live[top] >= size - high / 50) i = top;
  }
  const height = scene.live[i] < size && size < scene.live[i] + high / 50 ? scene.live[i] - 1 : size;
  const layer = layers.find(({ base, size: own }) => base[i] <= height && height < base[i] + own[i]);
  const isWide = edges[i + 1] - edges[i] > 6;
  const time = isWide ? Math.max(scene.t[i], Math.min(timeAt(x), (scene.t[i + 1] ?? Infinity) - 1)) : scene.t[i];
  return { cell, i, layer, time };
}

function describe(tip, { scene }, { cell, i, layer }) {
  const lines = [];
  if (layer) {
    const idle = layer.idle[i] === layer.size[i] ? " · after its last use" : "";
    lines.push(`${layer.kind === "temporary" ? "temporaries of " : ""}${layer.name} · ${sizeText(layer.size[i])}${idle}`);
  }
  if (i !== undefined) lines.push(`${sizeText(scene.live[i])} live`);
  if (cell) lines.push(`${cell.title}  ${cell.line}`);
  if (cell && i === undefined) lines.push(`${sizeText(cell.peak)} live at its peak${cell.failed ? ", and it failed" : ""}`);
  tip.replaceChildren();
  for (const line of lines) add(tip, "div", {}, line);
  tip.hidden = !lines.length;
}

// `onPick` gets a cell's start, or a time and a band; `onZoom` gets two times, or null.
function chart(place, { hint, onPick, onZoom = () => {} }) {
  const svg = add(place, "svg", { height: HEIGHT, role: "img", "aria-label": "Live bytes by holder, over time" });
  const key = add(place, "div", { class: "mx-key" }), tip = add(place, "div", { class: "mx-tip", hidden: "" });
  let state = {}, isDouble, view, pressed, brush;
  const zoomTo = (zoom) => (show({ zoom }), onZoom(zoom));
  function show(changes = {}) {
    state = { ...state, ...changes };
    if (!state.whole || place.clientWidth < 100 || pressed) return;
    const own = { ...state, plan: state.plan?.space === state.whole.space ? state.plan : null };
    view = layout(own, place.clientWidth);
    svg.setAttribute("width", place.clientWidth);
    svg.replaceChildren();
    key.replaceChildren();
    drawAxes(svg, view, state.cell);
    drawBands(svg, view, own);
    drawMarks(svg, view, own);
    drawKey(key, view, own);
    if (state.zoom) add(key, "button", { class: "mx-out" }, "Zoom out").onclick = () => zoomTo(null);
    else add(key, "span", { style: "margin-left:auto" }, hint);
  }
  const pointAt = (event) => {
    const { left, top } = svg.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top];
  };
  svg.onpointerdown = (event) => {
    if (!view || event.button) return;
    pressed = pointAt(event);
    svg.setPointerCapture(event.pointerId);
  };
  svg.onmousedown = ({ detail }) => void (isDouble = detail > 1); // a redrawn chart gets no dblclick
  svg.onpointermove = (event) => {
    if (!view) return;
    const [x, y] = pointAt(event);
    if (pressed && (brush || Math.abs(x - pressed[0]) > 5)) {
      brush ??= add(svg, "rect", { y: STRIP, height: BOTTOM - STRIP, fill: "rgba(128,128,128,0.3)" });
      brush.setAttribute("x", Math.min(x, pressed[0]));
      brush.setAttribute("width", Math.abs(x - pressed[0]));
    }
    describe(tip, view, hit(view, x, y));
    const isLeft = x < place.clientWidth / 2;
    tip.style.cssText = `top:${y + 14}px;${isLeft ? `left:${x + 12}` : `right:${place.clientWidth - x + 12}`}px`;
  };
  svg.onpointerup = svg.onpointercancel = (event) => {
    if (!pressed) return;
    const [x, y] = pointAt(event), times = [x, pressed[0]].sort((a, b) => a - b).map(view.timeAt);
    const { cell, layer, time } = hit(view, x, y), wasDragged = brush;
    pressed = brush = null;
    if (event.type === "pointercancel") show();
    else if (wasDragged) times[0] < times[1] ? zoomTo(times) : show();
    else if (state.zoom && isDouble) zoomTo(null);
    else (show(), onPick(y < STRIP ? { cell: cell?.t } : { time, band: layer?.key ?? "" }));
  };
  svg.onpointerleave = () => (tip.hidden = true);
  const resized = new ResizeObserver(() => requestAnimationFrame(() => show()));
  resized.observe(place);
  return { show, close: () => resized.disconnect() };
}
