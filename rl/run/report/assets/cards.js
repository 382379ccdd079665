// The cards of prompts and of their responses. `query` is the search as a regular expression, or null.

const SHORT_RESPONSE = 80; // characters; such responses are set in narrow columns
const PREVIEW = 200;

function message(role, text, classes, query) {
  const pieces = query ? text.split(query) : [text];
  const marked = pieces.map((piece, index) => (index % 2 ? html("mark", "", piece) : piece));
  return html("div", `message ${classes}`, role && html("span", "role", role), html("pre", "", marked));
}

function thumbnail(name, index) {
  const alt = `image ${index + 1}`;
  if (!run.images[name]) return html("span", "note", `Thinned: ${alt} is ${name} in the run's folder.`);
  return fill(html("img", ""), { src: run.images[name], alt, title: alt }, []);
}

// A message, and below it its images.
function turn(role, { content, images = [] }, classes, query) {
  const text = message(role, content, classes, query);
  return images.length ? html("div", "", text, html("div", "images", images.map(thumbnail))) : text;
}

const fact = (text, classes = "") => html("span", classes, text);

function rewardFacts(answer) {
  const culprit = answer.failure.startsWith("In the agent: ") ? "agent" : "reward";
  if (answer.outcome === "left out") {
    const reason = answer.failure ? "the reward failed" : "the reward was None";
    return [html("b", "", "left out"), fact(reason, answer.failure && "bad")];
  }
  return [
    html("b", "", `reward ${number(answer.reward)}`),
    answer.outcome === "penalized" && fact(`a penalty, since the ${culprit} failed`, "bad"),
    ...answer.parts.map(([name, value]) => fact(`${name} ${number(value)}`)),
    answer.advantage !== null && fact(`advantage ${number(answer.advantage, 3)}`),
  ];
}

function answerCard(answer, group, query, hasRewards) {
  const isAbove = hasRewards && answer.reward !== null && answer.reward > group.mean_reward + 1e-9;
  const edge = answer.failure ? "failed" : isAbove ? "above" : "";
  const facts = html(
    "div",
    "facts",
    hasRewards && rewardFacts(answer),
    fact(count(answer.num_tokens, "token")),
    answer.num_calls > 0 && fact(count(answer.num_calls, "call")),
    answer.num_branches > 1 && fact(`${whole(answer.num_branches)} branches`),
    answer.truncated && fact("cut off", "bad"),
  );
  const turns = answer.messages.map((one) => {
    const { role } = one;
    const isGiven = role && role !== "assistant";
    const classes = /^branch \d+$/.test(role) ? "given branch" : isGiven ? "given" : "";
    return turn(role, one, classes, query);
  });
  const failure = answer.failure && message("failure", answer.failure, "given failure", query);
  return html("article", `answer ${edge}`, facts, turns, failure);
}

function isShort(answer) {
  return !answer.failure && answer.messages.length === 1 && answer.messages[0].content.length < SHORT_RESPONSE;
}

// A side is one step's responses to a prompt: { step, group, answers, hasRewards }. Its group is null if it has none.
function answerList({ group, answers, hasRewards }, query) {
  if (!group) return html("p", "note", "This step had other data. The page holds no such row of it.");
  const cards = answers.map((answer) => answerCard(answer, group, query, hasRewards));
  return html("div", `answers ${answers.every(isShort) ? "short" : ""}`, cards);
}

function sideBySide(sides, query) {
  const column = (side) => html("div", "side", html("h3", "", `Step ${whole(side.step)}`), answerList(side, query));
  return html("div", "sides", sides.map(column));
}

function groupSummary(group, sides) {
  const rewards = sides
    .filter((side) => side.group && side.hasRewards)
    .map((side) => number(side.group.mean_reward, 3) + (sides.length > 1 ? ` at step ${whole(side.step)}` : ""));
  const numFailed = group.answers.filter(FILTERS["Failed"]).length;
  const numLeftOut = group.answers.filter(FILTERS["Left out"]).length;
  return html(
    "summary",
    "",
    html("b", "", `Prompt ${group.index + 1}`),
    fact(`${group.answers.length > 1 ? "mean " : ""}reward ${rewards.join(", ")}`, "muted"),
    numFailed && fact(`${numFailed} failed`, "bad"),
    numLeftOut && fact(`${numLeftOut} left out`, "muted"),
    fact(group.prompt.at(-1)?.content.slice(0, PREVIEW), "preview"),
  );
}

// A card gets its content when it is first opened.
function groupCard(group, sides, isOpen, query) {
  const card = html("details", "card group", groupSummary(group, sides));
  function expand() {
    if (card.childElementCount > 1) return;
    fill(card, {}, [
      group.prompt.map((one) => turn(one.role || "prompt", one, "given", query)),
      group.label && message("label", group.label, "given", query),
      sides.length > 1 ? sideBySide(sides, query) : answerList(sides[0], query),
      group.source && html("p", "note", group.source),
    ]);
  }
  card.dataset.key = group.key;
  card.addEventListener("toggle", expand);
  card.open = isOpen;
  if (isOpen) expand();
  return card;
}
