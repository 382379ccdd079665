// The view: which samples are shown, and how. It is kept in the address, after the #, and both the controls and the
// list are set from it. So they agree after Back, Forward, a reload or a pasted link.

const rewardsOf = (group) => group.answers.map((answer) => answer.reward).filter((reward) => reward !== null);

const FILTERS = {
  "All samples": () => true,
  "Mixed groups": (_, group) => new Set(rewardsOf(group)).size > 1,
  "Equal groups": (_, group) => new Set(rewardsOf(group)).size === 1,
  "Reward above 0": (answer) => answer.reward > 0,
  "Reward 0 or less": (answer) => answer.reward !== null && answer.reward <= 0,
  "Cut off": (answer) => answer.truncated,
  Failed: (answer) => Boolean(answer.failure),
  "Left out": (answer) => answer.outcome === "left out",
};

// Each gives a sample's rank, or null to put it last. A group's rank is the mean of its samples'.
const SORTS = {
  "As sampled": () => 0,
  "Highest reward": (answer) => (answer.reward === null ? null : -answer.reward),
  "Lowest reward": (answer) => answer.reward,
  Longest: (answer) => -answer.num_tokens,
  Shortest: (answer) => answer.num_tokens,
};

const seriesName = ({ evaluation }) => (evaluation === null ? "Training" : `Evaluation: ${evaluation}`);
const offered = (choices, name) => (Object.hasOwn(choices, name) ? name : Object.keys(choices)[0]);

// The batch of the step that `text` names, or else the nearest. Null if it names no step.
function nearestBatch(series, text) {
  if (!/^\d+$/.test(text ?? "")) return null;
  const distance = (batch) => Math.abs(batch.step - Number(text));
  return series.batches.reduce((best, batch) => (distance(batch) < distance(best) ? batch : best));
}

// Turns any parameters into a view that the page can show. `missing` names what they asked for and the page lacks.
function readView(parameters) {
  const named = run.series.find((one) => seriesName(one) === parameters.get("series"));
  const series = named ?? run.series[0];
  const batch = nearestBatch(series, parameters.get("step")) ?? series.batches.at(-1);
  const canCompare = series.evaluation !== null && series.batches.length > 1;
  const beside = canCompare ? nearestBatch(series, parameters.get("beside")) : null;
  const missing = [];
  if (parameters.get("series") && !named) missing.push(`"${parameters.get("series")}"`);
  for (const [name, found] of Object.entries({ step: batch, beside })) {
    const asked = parameters.get(name);
    if (asked && found && asked !== String(found.step)) missing.push(`step ${asked}`);
  }
  return {
    series,
    batch,
    canCompare,
    beside,
    filter: offered(FILTERS, parameters.get("filter")),
    sort: offered(SORTS, parameters.get("sort")),
    search: parameters.get("search") ?? "",
    prompt: parameters.get("prompt") ?? "", // the key of the prompt that the reader is at
    missing,
  };
}

// The view as the texts that the address and the controls hold.
function viewValues(view) {
  return {
    series: seriesName(view.series),
    step: String(view.batch.step),
    beside: view.beside ? String(view.beside.step) : "",
    filter: view.filter,
    sort: view.sort,
    search: view.search,
    prompt: view.prompt,
  };
}

function viewInAddress() {
  return readView(new URLSearchParams(location.hash.slice(1)));
}

function viewWith(view, values) {
  return readView(new URLSearchParams({ ...viewValues(view), ...values }));
}

function addressOf(view) {
  const given = Object.entries(viewValues(view)).filter(([, value]) => value);
  return new URL(`#${new URLSearchParams(given)}`, location.href);
}
