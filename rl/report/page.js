"use strict";
// Whatever comes from the run enters the page as a text node. Nothing here parses markup.

const byId = (id) => document.getElementById(id);
const run = JSON.parse(byId("data").textContent);
const settings = new Map(run.settings);
const curves = new Map(run.history.curves.map((curve) => [curve.name, curve]));
const REWARD = "rollout/raw_reward", FAILURES = "rollout/reward_failures";
const DIFFERENCE = "train/train_rollout_logprob_max_diff";
const evaluations = [...curves.keys()].filter((name) => /^eval\/[^/]+$/.test(name));

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter(Boolean));
  return node;
}
const html = (tag, classes, ...children) => fill(document.createElement(tag), classes ? { class: classes } : {}, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const whole = (value) => value.toLocaleString("en-US", { maximumFractionDigits: 0 });
const count = (value, noun) => `${whole(value)} ${noun}${value === 1 ? "" : "s"}`;
const mean = (values) => (values.length ? values.reduce((a, b) => a + b) / values.length : null);
function number(value, digits = 4) {
  if (value === null) return "n/a";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e7)) return Number(value.toPrecision(digits)).toExponential();
  return size >= 1000 ? whole(value) : String(Number(value.toPrecision(digits)));
}

// The headline

function showHeadline() {
  const tile = (title, value, detail, tone = "") =>
    html("div", "card", html("dt", "", title), html("dd", `value ${tone}`, value), html("dd", "muted", detail));
  const progress = (title, { first, last, num_values }) =>
    tile(title, number(last[1], 3), `${num_values > 1 ? `from ${number(first[1], 3)} ` : ""}at step ${whole(first[0])}`);
  const step = run.history.last_step, difference = curves.get(DIFFERENCE), steps = Number(settings.get("steps"));
  const tiles = [
    step ? tile("Step", whole(step), steps ? `of ${whole(steps)}` : "")
      : tile("Step", step === null ? "none" : "0", step === null ? "no step has finished" : "not trained in this run"),
  ];
  if (curves.has(REWARD)) tiles.push(progress("Reward", curves.get(REWARD)));
  for (const name of evaluations) tiles.push(progress(`Score on ${name.slice(5)}`, curves.get(name)));
  if (difference) {
    const largest = difference.num_not_finite ? "not finite" : number(difference.greatest);
    const detail = `the largest in ${count(difference.num_values, "step")}`;
    tiles.push(tile("Trainer-sampler logprob difference", largest, detail, largest === "0" ? "good" : "bad"));
  }
  document.title = `${run.name} · Lockstep`;
  byId("name").textContent = run.name;
  const brief = (path) => path.split("/").filter(Boolean).slice(-2).join("/");  // a hub id stays whole
  byId("model").textContent = ["model", "adapter"].filter((key) => settings.has(key))
    .map((key) => `${key} ${brief(settings.get(key))}`).join(", ");
  byId("headline").append(...tiles);
}

// The curves

const MAX_LINES = 6, HEIGHT = 150, MARGIN = { top: 8, right: 12, bottom: 20 };

function ticks(low, high, most, least = 0) {
  const rough = Math.max((high - low) / most, least), power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.floor(low / gap + 1e-9), last = Math.ceil(high / gap - 1e-9);
  return Number.isFinite(last - first) ? Array.from({ length: last - first + 1 }, (_, i) => (first + i) * gap) : [low, high];
}

function valueTicks(lines) {
  const values = lines.flatMap(({ curve }) => curve.points.flatMap((p) => [p[1], p[3], p[4]])).filter(Number.isFinite);
  const low = values.length ? Math.min(...values) : 0, high = values.length ? Math.max(...values) : 0;
  if (high - low > Math.abs(high) * 1e-3) return ticks(low, high, 4);
  return high ? ticks(Math.min(0, low), Math.max(0, high), 4) : [0, 1];
}

function drawLine({ curve }, index, x, y) {
  const known = (point) => point && point[1] !== null, at = (p, column = 1) => `${x(p[0])},${y(p[column] ?? p[1])}`;
  const { points } = curve, shown = points.filter(known);
  const line = points.map((p, i) => (known(p) ? (known(points[i - 1]) ? "L" : "M") + at(p) : ""));
  const dots = points.filter((p, i) => known(p) && (points.length <= 25 || !(known(points[i - 1]) || known(points[i + 1]))));
  const band = [...shown.map((p) => at(p, 3)), ...shown.map((p) => at(p, 4)).reverse()];
  return svg("g", { class: `c${index}` },
    points.length < curve.num_values && svg("polygon", { class: "band", points: band.join(" ") }),
    svg("path", { class: "curve", d: line.join("") }),
    svg("path", { class: "dots", d: dots.map((p) => `M${at(p)}h0`).join("") }));
}

function chart(title, lines) {
  const steps = [...new Set(lines.flatMap(({ curve }) => curve.points.map((p) => p[0])))].sort((a, b) => a - b);
  const where = html("span", "muted"), legend = html("div", "legend"), cursor = svg("g", {});
  const plot = svg("svg", { tabindex: 0, role: "img", "aria-label": `${title}. The arrow keys read its values.` });
  let place = steps.length - 1, x, y;

  function read(newPlace, isPointing) {
    place = Math.max(0, Math.min(steps.length - 1, newPlace));
    const step = steps[place];
    const points = lines.map(({ curve }) => curve.points.find((p) => (p[2] ?? p[0]) <= step && step <= p[0]) ?? [step, null]);
    where.textContent = points[0].length > 2 ? `steps ${whole(points[0][2])}–${whole(points[0][0])}` : `step ${whole(step)}`;
    legend.replaceChildren(...lines.map(({ label, curve }, i) =>
      html("span", "", html("i", `swatch c${i}`), html("span", "muted", `${label} `), html("b", "", number(points[i][1])),
        points[i][3] !== points[i][4] && html("span", "muted", ` (${number(points[i][3])} to ${number(points[i][4])})`),
        curve.num_not_finite && html("span", "bad", ` not finite at ${count(curve.num_not_finite, "step")}`))));
    cursor.replaceChildren();
    if (!isPointing || !x) return;
    fill(cursor, {}, [
      svg("path", { class: "cursor", d: `M${x(step)},${MARGIN.top}V${HEIGHT - MARGIN.bottom}` }),
      points.map((p, i) => p[1] !== null && svg("path", { class: `dots c${i}`, d: `M${x(p[0])},${y(p[1])}h0` })),
    ]);
  }

  function draw(width) {
    const levels = valueTicks(lines), low = levels[0], high = levels.at(-1), last = Math.max(1, steps.at(-1));
    const left = 10 + 7 * Math.max(...levels.map((level) => number(level).length));
    x = (step) => +(left + (step / last) * (width - left - MARGIN.right)).toFixed(1);
    y = (value) => +(MARGIN.top + ((high - value) / (high - low)) * (HEIGHT - MARGIN.top - MARGIN.bottom)).toFixed(1);
    plot.replaceChildren(
      ...levels.flatMap((level) => [
        svg("path", { class: "grid", d: `M${left},${y(level)}H${x(last)}` }),
        svg("text", { x: left - 6, y: y(level) + 4, "text-anchor": "end" }, number(level)),
      ]),
      ...ticks(0, last, 5, 1).filter((step) => step <= last).map((step) =>
        svg("text", { x: Math.min(x(step), width - 3.5 * whole(step).length), y: HEIGHT - 4, "text-anchor": "middle" }, whole(step))),
      ...lines.map((line, i) => drawLine(line, i, x, y)).reverse(),
      cursor);
  }

  const point = (event) => {
    const distances = steps.map((step) => Math.abs(x(step) - (event.clientX - plot.getBoundingClientRect().left)));
    read(distances.indexOf(Math.min(...distances)), true);
  };
  for (const name of ["pointermove", "pointerdown"]) plot.addEventListener(name, point);
  plot.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && read(Infinity, false));
  plot.addEventListener("focus", () => (legend.setAttribute("aria-live", "polite"), read(place, true)));
  plot.addEventListener("blur", () => (legend.removeAttribute("aria-live"), read(Infinity, false)));
  plot.addEventListener("keydown", (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity }[event.key];
    if (!move) return;
    event.preventDefault();
    read(place + move, true);
  });
  read(place, false);
  const figure = html("figure", "card", html("figcaption", "", html("h3", "", title), where), steps.length > 1 && plot, legend);
  new ResizeObserver(([{ contentRect }]) => contentRect.width && draw(contentRect.width)).observe(figure);
  return figure;
}

function showCurves() {
  const rest = new Map(curves);
  const size = (curve) => Math.max(1, ...curve.points.map((p) => Math.abs(p[1])));
  // A curve on a much larger scale would flatten the others, so it gets a chart of its own.
  function take(title, name, label, prefix) {
    if (!rest.has(name)) return [];
    const parts = [...rest.values()].filter((c) => prefix && c.name.startsWith(prefix) && size(c) <= 3 * size(curves.get(name)));
    const lines = [{ label, curve: curves.get(name) }, ...parts.map((curve) => ({ label: curve.name.slice(prefix.length), curve }))];
    lines.splice(MAX_LINES);
    for (const { curve } of lines) rest.delete(curve.name);
    return [chart(title, lines)];
  }
  byId("main-charts").append(
    ...take("Reward", REWARD, "mean", "rollout/reward/"),
    ...evaluations.flatMap((name) => take(`Evaluation: ${name.slice(5)}`, name, "score", `${name}/`)),
    ...take("Response length", "rollout/response_len/mean", "mean tokens"),
    ...take("Logprob difference", DIFFERENCE, "largest"),
    ...take("Groups with equal rewards", "rollout/zero_std_ratio", "share"),
    ...take("Gradient norm", "train/grad_norm", "before clipping"),
    ...(curves.get(FAILURES)?.greatest ? take("Reward failures", FAILURES, "samples") : []));
  const family = (name) => name.split("/")[0];
  for (const prefix of new Set([...rest.keys()].map(family))) {
    const members = [...rest.values()].filter((curve) => family(curve.name) === prefix);
    const charts = members.map((curve) => chart(curve.name, [{ label: curve.name.split("/").at(-1), curve }]));
    const summary = html("summary", "", html("b", "", `${prefix}/ `), html("span", "muted", count(members.length, "more metric")));
    byId("other-charts").append(html("details", "", summary, html("div", "charts", charts)));
  }
  const { num_curves_left_out: leftOut, num_damaged_lines: damaged } = run.history;
  byId("curves-note").textContent = [
    !curves.size && "There are no metrics yet.",
    [...curves.values()].some((curve) => curve.points.length < curve.num_values) &&
      "Long curves are thinned: a point is the mean of several steps, and the band spans their least and greatest value.",
    leftOut && `Not drawn: ${count(leftOut, "more metric")} in metrics.jsonl.`,
    damaged && `Skipped: ${count(damaged, "damaged line")} of metrics.jsonl.`,
  ].filter(Boolean).join(" ");
}

// The samples

const PAGE = 20, NUM_OPEN = 2;
const rewards = (group) => group.answers.map((answer) => answer.reward).filter((reward) => reward !== null);
const FILTERS = {
  "All samples": () => true,
  "Mixed groups": (_, group) => new Set(rewards(group)).size > 1,
  "Equal groups": (_, group) => new Set(rewards(group)).size === 1,
  "Reward above 0": (answer) => answer.reward > 0,
  "Reward 0 or less": (answer) => answer.reward !== null && answer.reward <= 0,
  "Truncated": (answer) => answer.truncated,
  "Failed": (answer) => answer.reward === null,
};
const ascending = (a, b) => (a === null) - (b === null) || a - b;
const SORTS = {  // each gives a sample's rank; a group's is the mean of its samples'
  "As sampled": () => 0,
  "Highest reward": (answer) => (answer.reward === null ? null : -answer.reward),
  "Lowest reward": (answer) => answer.reward,
  "Longest": (answer) => -answer.num_tokens,
  "Shortest": (answer) => answer.num_tokens,
};

function message(role, text, classes, query) {
  const pieces = query ? text.split(query).map((piece, i) => (i % 2 ? html("mark", "", piece) : piece)) : [text];
  const block = html("pre", "");
  for (const piece of pieces.filter(Boolean)) block.append(piece);
  return html("div", `message ${classes}`, role && html("span", "role", role), block);
}

function answerCard(answer, groupMean, query) {
  const failed = answer.reward === null, fact = (text, classes = "") => html("span", classes, text);
  return html("article", `answer ${failed ? "failed" : answer.reward > groupMean + 1e-9 ? "above" : ""}`,
    html("div", "facts",
      failed ? fact("no reward", "bad") : html("b", "", `reward ${number(answer.reward)}`),
      answer.parts.map(([name, value]) => fact(`${name} ${number(value)}`)),
      answer.advantage !== null && fact(`advantage ${number(answer.advantage, 3)}`),
      fact(count(answer.num_tokens, "token")),
      answer.truncated && fact("truncated", "bad")),
    answer.messages.map(({ role, content }) => message(role, content, role && role !== "assistant" ? "given" : "", query)),
    answer.failure && message("failure", answer.failure, "given failure", query));
}

function groupCard({ group, answers }, isOpen, query) {
  const groupMean = mean(rewards(group)), numFailed = group.answers.length - rewards(group).length;
  const card = html("details", "card group", html("summary", "",
    html("b", "", `Prompt ${group.index + 1}`),
    html("span", "muted", `${group.answers.length > 1 ? "mean " : ""}reward ${number(groupMean, 3)}`),
    numFailed && html("span", "bad", `${numFailed} failed`),
    html("span", "preview", group.prompt.at(-1)?.content.slice(0, 200))));
  const isShort = answers.every((a) => !a.failure && a.messages.length === 1 && a.messages[0].content.length < 80);
  const expand = () => card.childElementCount === 1 && fill(card, {}, [
    group.prompt.map(({ role, content }) => message(role || "prompt", content, "given", query)),
    group.label && message("label", group.label, "given", query),
    html("div", `answers ${isShort ? "short" : ""}`, answers.map((answer) => answerCard(answer, groupMean, query))),
    group.source && html("p", "note", group.source),
  ]);
  card.addEventListener("toggle", expand);
  card.open = isOpen;
  if (isOpen) expand();
  return card;
}

function showSamples() {
  const [series, step, filter, sort, search, more, note] =
    ["series", "step", "filter", "sort", "search", "more", "samples-note"].map(byId);
  if (!run.batches.length) {
    byId("controls").hidden = true;
    note.textContent = "The run's folder has no samples.";
    return;
  }
  const offer = (select, labels) => select.replaceChildren(...labels.map((label) => new Option(label)));
  const names = [...new Set(run.batches.map(({ file }) => file.evaluation))].sort((a, b) => (b === null) - (a === null));
  const batches = () => run.batches.filter(({ file }) => file.evaluation === names[series.selectedIndex]);
  let found, query;

  function showMore() {
    const done = byId("groups").childElementCount;
    const cards = found.slice(done, done + PAGE).map((one, i) => groupCard(one, done + i < NUM_OPEN || !!query, query));
    byId("groups").append(...cards);
    more.hidden = done + PAGE >= found.length;
    return cards;
  }

  function update() {
    const { file, excerpt } = batches()[step.selectedIndex], keep = FILTERS[filter.value], rank = SORTS[sort.value];
    query = search.value && new RegExp(`(${search.value.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
    const matches = (messages, ...texts) => !query || [...messages.map((m) => m.content), ...texts].some((t) => query.test(t));
    found = excerpt.groups.map((group) => {
      const inPrompt = matches(group.prompt, group.label, group.source);
      const answers = group.answers.filter((a) => keep(a, group) && (inPrompt || matches(a.messages, a.failure)));
      answers.sort((a, b) => ascending(rank(a), rank(b)));
      return { group, answers, rank: mean(answers.map(rank).filter((value) => value !== null)) };
    }).filter(({ answers }) => answers.length).sort((a, b) => ascending(a.rank, b.rank));
    const total = (list) => list.reduce((sum, { answers }) => sum + answers.length, 0), held = total(excerpt.groups);
    note.textContent = [
      `${count(total(found), "sample")} of ${count(found.length, "prompt")}, from ${file.path}.`,
      held !== excerpt.num_samples &&
        `Thinned: this page has ${whole(held)} of that file's ${excerpt.num_samples === null ? "" : `${whole(excerpt.num_samples)} `}samples.`,
      run.batches.length < run.num_files &&
        `Thinned to ${whole(run.batches.length)} of the run's ${whole(run.num_files)} sample files.`,
    ].filter(Boolean).join(" ");
    byId("groups").replaceChildren();
    showMore();
  }

  function chooseSeries() {
    offer(step, batches().map(({ file }) => whole(file.step)));
    step.selectedIndex = step.length - 1;
    update();
  }

  offer(series, names.map((name) => (name === null ? "Training" : `Evaluation: ${name}`)));
  offer(filter, Object.keys(FILTERS));
  offer(sort, Object.keys(SORTS));
  series.addEventListener("input", chooseSeries);
  for (const control of [step, filter, sort, search]) control.addEventListener("input", update);
  more.addEventListener("click", () => showMore()[0].firstChild.focus());
  chooseSeries();
}

showHeadline();
showCurves();
showSamples();
byId("settings-list").append(...run.settings.map(([key, value]) => html("div", "", html("dt", "", key), html("dd", "", value))));
