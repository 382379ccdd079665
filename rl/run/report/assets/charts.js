// The curves. A chart is drawn again whenever its width changes.

const HEIGHT = 150;
const MARGIN = { top: 8, right: 12, bottom: 20 };
const MAX_DOTTED_POINTS = 25;
const KEY_MOVES = { ArrowLeft: -1, ArrowRight: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity };

function readPoint([step, value, firstStep = step, least = value, greatest = value]) {
  return { step, value, firstStep, least, greatest };
}

const curves = new Map(run.curves.map((curve) => [curve.name, { ...curve, points: curve.points.map(readPoint) }]));
const isThinned = (curve) => curve.points.length < curve.num_values;

// About `most` round numbers that span low to high, at least `leastGap` apart.
function ticks(low, high, most, leastGap = 0) {
  const roughGap = Math.max((high - low) / most, leastGap);
  const power = 10 ** Math.floor(Math.log10(roughGap));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= roughGap * 0.999);
  const first = Math.floor(low / gap + 1e-9);
  const last = Math.ceil(high / gap - 1e-9);
  if (!Number.isFinite(last - first)) return [low, high];
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * gap);
}

function valueTicks(lines) {
  const points = lines.flatMap(({ curve }) => curve.points);
  const values = points.flatMap((point) => [point.least, point.greatest]).filter(Number.isFinite);
  const low = values.length ? Math.min(...values) : 0;
  const high = values.length ? Math.max(...values) : 0;
  if (high - low > Math.abs(high) * 1e-3) return ticks(low, high, 4);
  return high ? ticks(Math.min(0, low), Math.max(0, high), 4) : [0, 1];
}

// Splits a curve into the runs of points that a line joins. It joins none across a change or a value that is not finite.
function stretches(points) {
  const found = [];
  let previous = null;
  for (const point of points) {
    if (point.value === null) {
      previous = null;
      continue;
    }
    if (!previous || changedBetween(previous.step, point.step)) found.push([]);
    found.at(-1).push(point);
    previous = point;
  }
  return found;
}

function drawLine(curve, colour, { x, y }) {
  const at = (point, field = "value") => `${x(point.step)},${y(point[field])}`;
  const trace = (points, field) => points.map((point) => at(point, field)).join("L");
  const band = (points) => `M${trace(points, "least")}L${trace([...points].reverse(), "greatest")}Z`;
  const pieces = stretches(curve.points);
  const dotted = pieces.filter((points) => points.length === 1 || curve.points.length <= MAX_DOTTED_POINTS).flat();
  return svg(
    "g",
    { class: `c${colour}` },
    isThinned(curve) && svg("path", { class: "band", d: pieces.map(band).join("") }),
    svg("path", { class: "curve", d: pieces.map((points) => `M${trace(points)}`).join("") }),
    svg("path", { class: "dots", d: dotted.map((point) => `M${at(point)}h0`).join("") }),
  );
}

const verticalPath = (left) => `M${left},${MARGIN.top}V${HEIGHT - MARGIN.bottom}`;

function drawChanges({ x, lastStep }) {
  return run.changes
    .filter(({ step }) => step <= lastStep)
    .map(({ step, description }) => {
      const title = svg("title", {}, `After step ${whole(step)}: ${description}`);
      return svg("path", { class: "change", d: verticalPath(x(Math.min(step + 0.5, lastStep))) }, title);
    });
}

// Where steps and values lie in a chart of that width.
function makeScales(lines, lastStep, width) {
  const levels = valueTicks(lines);
  const low = levels[0];
  const high = levels.at(-1);
  const left = 10 + 7 * Math.max(...levels.map((level) => number(level).length));
  const innerHeight = HEIGHT - MARGIN.top - MARGIN.bottom;
  const x = (step) => Number((left + (step / lastStep) * (width - left - MARGIN.right)).toFixed(1));
  const y = (value) => Number((MARGIN.top + ((high - value) / (high - low)) * innerHeight).toFixed(1));
  return { x, y, levels, lastStep, width };
}

function drawAxes({ x, y, levels, lastStep, width }) {
  const grid = levels.flatMap((level) => [
    svg("path", { class: "grid", d: `M${x(0)},${y(level)}H${x(lastStep)}` }),
    svg("text", { x: x(0) - 6, y: y(level) + 4, "text-anchor": "end" }, number(level)),
  ]);
  const steps = ticks(0, lastStep, 5, 1).filter((step) => step <= lastStep);
  const labels = steps.map((step) => {
    const centre = Math.min(x(step), width - 3.5 * whole(step).length);
    return svg("text", { x: centre, y: HEIGHT - 4, "text-anchor": "middle" }, whole(step));
  });
  return [...grid, ...labels];
}

function legendEntry({ label, curve }, colour, point) {
  return html(
    "span",
    "",
    html("i", `swatch c${colour}`),
    html("span", "muted", `${label} `),
    html("b", "", number(point.value)),
    point.least !== point.greatest && html("span", "muted", ` (${number(point.least)} to ${number(point.greatest)})`),
    curve.num_not_finite && html("span", "bad", ` not finite at ${count(curve.num_not_finite, "step")}`),
  );
}

function pointAt(curve, step) {
  return curve.points.find((point) => point.firstStep <= step && step <= point.step) ?? readPoint([step, null]);
}

function chart(title, lines) {
  const allSteps = lines.flatMap(({ curve }) => curve.points.map((point) => point.step));
  const steps = [...new Set(allSteps)].sort((a, b) => a - b);
  const caption = html("span", "muted");
  const legend = html("div", "legend");
  const cursor = svg("g", {});
  const plot = svg("svg", { tabindex: 0, role: "img", "aria-label": `${title}. The arrow keys read its values.` });
  let selected = steps.length - 1;
  let scales = null;

  function select(index, hasCursor) {
    selected = Math.max(0, Math.min(steps.length - 1, index));
    const points = lines.map(({ curve }) => pointAt(curve, steps[selected]));
    const { firstStep, step } = points[0];
    caption.textContent = firstStep < step ? `steps ${whole(firstStep)}–${whole(step)}` : `step ${whole(step)}`;
    legend.replaceChildren(...lines.map((line, colour) => legendEntry(line, colour, points[colour])));
    cursor.replaceChildren();
    if (!hasCursor || !scales) return;
    cursor.append(svg("path", { class: "cursor", d: verticalPath(scales.x(steps[selected])) }));
    for (const [colour, point] of points.entries()) {
      if (point.value === null) continue;
      cursor.append(
        svg("path", { class: `dots c${colour}`, d: `M${scales.x(point.step)},${scales.y(point.value)}h0` }),
      );
    }
  }

  function selectNearest(event) {
    const left = event.clientX - plot.getBoundingClientRect().left;
    const distances = steps.map((step) => Math.abs(scales.x(step) - left));
    select(distances.indexOf(Math.min(...distances)), true);
  }

  function draw(width) {
    scales = makeScales(lines, Math.max(1, steps.at(-1)), width);
    const drawn = lines.map(({ curve }, colour) => drawLine(curve, colour, scales));
    plot.replaceChildren(...drawAxes(scales), ...drawChanges(scales), ...drawn.reverse(), cursor);
  }

  plot.addEventListener("pointermove", selectNearest);
  plot.addEventListener("pointerdown", selectNearest);
  plot.addEventListener("pointerleave", (event) => {
    if (event.pointerType === "mouse") select(Infinity, false);
  });
  plot.addEventListener("focus", () => {
    legend.setAttribute("aria-live", "polite");
    select(selected, true);
  });
  plot.addEventListener("blur", () => {
    legend.removeAttribute("aria-live");
    select(Infinity, false);
  });
  plot.addEventListener("keydown", (event) => {
    if (!KEY_MOVES[event.key]) return;
    event.preventDefault();
    select(selected + KEY_MOVES[event.key], true);
  });
  select(selected, false);

  const heading = html("figcaption", "", html("h3", "", title), caption);
  const figure = html("figure", "card", heading, steps.length > 1 && plot, legend);
  const observer = new ResizeObserver(([{ contentRect }]) => {
    if (contentRect.width) draw(contentRect.width);
  });
  observer.observe(figure);
  return figure;
}

function showCurves() {
  const rest = new Map(curves);
  for (const { title, lines } of run.charts) {
    const withCurves = lines.map(({ label, curve }) => ({ label, curve: curves.get(curve) }));
    byId("main-charts").append(chart(title, withCurves));
    for (const line of lines) rest.delete(line.curve);
  }
  const prefixOf = (name) => name.split("/")[0];
  for (const prefix of new Set([...rest.keys()].map(prefixOf))) {
    const members = [...rest.values()].filter((curve) => prefixOf(curve.name) === prefix);
    const charts = members.map((curve) => chart(curve.name, [{ label: curve.name.split("/").at(-1), curve }]));
    const amount = html("span", "muted", count(members.length, "more metric"));
    const summary = html("summary", "", html("b", "", `${prefix}/ `), amount);
    byId("other-charts").append(html("details", "", summary, html("div", "charts", charts)));
  }
  byId("curves-note").textContent = sentences(
    !curves.size && "There are no metrics yet.",
    run.changes.length && "A dashed line marks a change, and no curve is drawn across it.",
    [...curves.values()].some(isThinned) &&
      "Long curves are thinned: a point is the mean of several steps, and the band spans their least and greatest value.",
    run.num_curves_left_out && `Not drawn: ${count(run.num_curves_left_out, "more metric")} in metrics.jsonl.`,
    run.num_damaged_lines && `Skipped: ${count(run.num_damaged_lines, "damaged line")} of metrics.jsonl.`,
  );
}
