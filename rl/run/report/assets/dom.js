"use strict";
// The run's data, and helpers that build elements and format numbers.
// Whatever comes from the run enters the page as a text node. No script parses markup.

const byId = (id) => document.getElementById(id);
const run = JSON.parse(byId("data").textContent);

// Children may come in arrays. Those that are false, 0 or empty are skipped.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat().filter(Boolean)) node.append(child);
  return node;
}

function html(tag, classes, ...children) {
  return fill(document.createElement(tag), classes ? { class: classes } : {}, children);
}

function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

const whole = (value) => value.toLocaleString("en-US", { maximumFractionDigits: 0 });
const count = (value, noun) => `${whole(value)} ${noun}${value === 1 ? "" : "s"}`;
const sentences = (...texts) => texts.filter(Boolean).join(" ");

function number(value, digits = 4) {
  if (value === null) return "n/a";
  const size = Math.abs(value);
  const rounded = Number(value.toPrecision(digits));
  if (size && (size < 1e-3 || size >= 1e7)) return rounded.toExponential();
  return size >= 1000 ? whole(value) : String(rounded);
}

// Whether a setting or an input changed between two steps, so that their scores must not be compared.
function changedBetween(step, otherStep) {
  return run.changes.some(
    (change) => Math.min(step, otherStep) <= change.step && change.step < Math.max(step, otherStep),
  );
}
