// The samples: the controls, and the list of prompts that a view selects.

const PAGE = 20; // prompts that are added to the list at a time
const NUM_OPEN = 2;
const CONTROLS = ["series", "step", "beside", "filter", "sort", "search"];

const ascending = (a, b) => (a === null) - (b === null) || a - b;
const numAnswers = (groups) => groups.reduce((sum, { answers }) => sum + answers.length, 0);
const mean = (values) => (values.length ? values.reduce((a, b) => a + b) / values.length : null);

function searchQuery(text) {
  const escaped = text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  return text ? new RegExp(`(${escaped})`, "i") : null;
}

// The prompts of the view's step that pass its filter and its search, each with the responses that do, in order.
function findPrompts(view) {
  const query = searchQuery(view.search);
  const rank = SORTS[view.sort];
  const matches = (messages, ...texts) =>
    !query || [...messages.map(({ content }) => content), ...texts].some((text) => query.test(text));
  const prompts = view.batch.groups.map((group) => {
    const isInPrompt = matches(group.prompt, group.label, group.source);
    const answers = group.answers
      .filter((answer) => FILTERS[view.filter](answer, group))
      .filter((answer) => isInPrompt || matches(answer.messages, answer.failure))
      .sort((a, b) => ascending(rank(a), rank(b)));
    return { group, answers, rank: mean(answers.map(rank).filter((value) => value !== null)) };
  });
  return prompts.filter(({ answers }) => answers.length).sort((a, b) => ascending(a.rank, b.rank));
}

// The prompt's responses at the view's step and at the step beside it, the earlier first.
function sidesOf({ group, answers }, { batch, beside }) {
  const sides = [{ step: batch.step, group, answers, hasRewards: true }];
  if (beside) {
    const other = beside.groups.find(({ key }) => key === group.key) ?? null;
    const hasRewards = !changedBetween(batch.step, beside.step);
    sides.push({ step: beside.step, group: other, answers: other?.answers, hasRewards });
  }
  return sides.sort((a, b) => a.step - b.step);
}

function describe({ series, batch, beside, missing }, prompts) {
  const numHeld = numAnswers(batch.groups);
  const inFile = batch.num_samples === null ? "samples" : count(batch.num_samples, "sample");
  return sentences(
    missing.length && `This page does not hold ${missing.join(" or ")}.`,
    `${count(numAnswers(prompts), "sample")} of ${count(prompts.length, "prompt")}, from ${batch.path}.`,
    numHeld !== batch.num_samples && `Thinned: this page has ${whole(numHeld)} of that file's ${inFile}.`,
    series.batches.length < series.num_files &&
      `Thinned to ${whole(series.batches.length)} of ${count(series.num_files, "step")}; the run's folder has them all.`,
    beside &&
      changedBetween(batch.step, beside.step) &&
      `The run was changed between these steps, so the rewards of step ${whole(beside.step)} are not shown.`,
  );
}

// Replaces a menu's options only if they differ, so that it stays open under the arrow keys.
function offer(id, options) {
  const menu = byId(id);
  const isSame = menu.length === options.length && options.every(({ value }, index) => menu[index].value === value);
  if (!isSame) menu.replaceChildren(...options);
}

function setControls(view) {
  const named = (names) => names.map((name) => new Option(name, name));
  const steps = () => view.series.batches.map(({ step }) => new Option(whole(step), step));
  offer("series", named(run.series.map(seriesName)));
  offer("step", steps());
  offer("beside", [new Option("None", ""), ...steps()]);
  offer("filter", named(Object.keys(FILTERS)));
  offer("sort", named(Object.keys(SORTS)));
  byId("beside").parentElement.hidden = !view.canCompare;
  const values = viewValues(view);
  for (const id of CONTROLS) {
    if (byId(id).value !== values[id]) byId(id).value = values[id];
  }
}

// The list of prompts. From one step of an evaluation to another, it keeps what is open and where the reader is.
class PromptList {
  view = null;
  prompts = [];
  isOpen = new Map(); // by key, for the prompts that have been in the list

  get cards() {
    return [...byId("groups").children];
  }

  cardOf(key) {
    return this.cards.find((card) => card.dataset.key === key);
  }

  show(view) {
    const old = this.view;
    const isSameList = old && ["series", "filter", "sort", "search"].every((name) => old[name] === view[name]);
    const keepsPlace = isSameList && view.series.evaluation !== null;
    const place = keepsPlace ? this.place() : null;
    const numShown = keepsPlace ? this.cards.length : 0;
    if (keepsPlace) this.cards.forEach((card) => this.isOpen.set(card.dataset.key, card.open));
    else this.isOpen.clear();
    if (view.prompt) this.isOpen.set(view.prompt, true);

    this.view = view;
    this.prompts = findPrompts(view);
    const lastNeeded = this.prompts.findLastIndex(({ group }) => [view.prompt, place?.key].includes(group.key));
    byId("samples-note").textContent = describe(view, this.prompts);
    byId("groups").replaceChildren();
    this.extend(Math.max(PAGE, numShown, lastNeeded + 1));
    const card = place && this.cardOf(place.key);
    if (card) scrollBy(0, card.getBoundingClientRect().top - place.top);
    else if (old && byId("samples").getBoundingClientRect().top < 0) byId("samples").scrollIntoView();
  }

  // Adds so many cards, and returns them.
  extend(amount) {
    const start = this.cards.length;
    const query = searchQuery(this.view.search);
    const cards = this.prompts.slice(start, start + amount).map((prompt, index) => {
      const isOpen = this.isOpen.get(prompt.group.key) ?? (start + index < NUM_OPEN || query !== null);
      return groupCard(prompt.group, sidesOf(prompt, this.view), isOpen, query);
    });
    fill(byId("groups"), {}, cards);
    byId("more").hidden = start + amount >= this.prompts.length;
    return cards;
  }

  // The card that the reader is at: the one opened last if it is in sight, or else the first in sight after scrolling.
  place() {
    const edge = Math.max(0, byId("controls").getBoundingClientRect().bottom);
    const inSight = this.cards.filter((card) => {
      const { top, bottom } = card.getBoundingClientRect();
      return bottom > edge && top < innerHeight;
    });
    const hasScrolled = byId("groups").getBoundingClientRect().top < edge;
    const card = inSight.find((one) => one.dataset.key === this.view.prompt) ?? (hasScrolled ? inSight[0] : null);
    return card && { key: card.dataset.key, top: card.getBoundingClientRect().top };
  }
}

function showSamples() {
  if (!run.series.length) {
    byId("controls").hidden = true;
    byId("samples-note").textContent = "The run's folder has no samples.";
    return;
  }
  const list = new PromptList();

  function show(view) {
    setControls(view);
    list.show(view);
  }

  function showAddress() {
    const previous = list.view?.prompt;
    show(viewInAddress());
    if (list.view.prompt !== previous) list.cardOf(list.view.prompt)?.scrollIntoView();
  }

  function choose(id) {
    const isTypingOn = id === "search" && list.view.search !== ""; // a search is one entry of the history
    const dropped = id === "series" ? { step: "", beside: "", prompt: "" } : {};
    const view = viewWith(list.view, { ...dropped, [id]: byId(id).value });
    if (isTypingOn) history.replaceState(null, "", addressOf(view));
    else history.pushState(null, "", addressOf(view)); // before the list scrolls, so that Back returns to this place
    show(view);
  }

  function notePrompt(event) {
    const card = event.target.closest("summary")?.parentElement;
    if (!card || (card.open && card.dataset.key !== list.view.prompt)) return;
    list.view = viewWith(list.view, { prompt: card.open ? "" : card.dataset.key }); // the click has yet to toggle it
    history.replaceState(null, "", addressOf(list.view));
  }

  for (const id of CONTROLS) byId(id).addEventListener("input", () => choose(id));
  byId("groups").addEventListener("click", notePrompt);
  byId("more").addEventListener("click", () => list.extend(PAGE)[0].firstChild.focus());
  addEventListener("popstate", showAddress);
  addEventListener("pageshow", () => setControls(list.view)); // a browser may have put back what they held before
  showAddress();
}
