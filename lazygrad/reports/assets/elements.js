// Making elements, and writing numbers. Text only ever becomes a text node.
"use strict";

const byId = (id) => document.getElementById(id);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const most = (numbers) => numbers.reduce((a, b) => Math.max(a, b), -Infinity);
const least = (numbers) => numbers.reduce((a, b) => Math.min(a, b), Infinity);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children.flat()) element.append(child);
  return element;
}

const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS(byId("memory").namespaceURI, tag), attributes, children);

// The attributes of whatever stands for some kernels. A click on it chooses the first.
const standsFor = (kernels, more = "") => ({
  class: `kernel ${kernels[0].kind} ${more}`,
  "data-kernels": kernels.map((kernel) => kernel.number).join(" "),
});

function tabs(names, chosen, choose) {
  return names.map((name) => {
    const button = html("button", { "aria-pressed": name === chosen }, name);
    button.onclick = () => choose(name);
    return button;
  });
}

function scaled(number, prefixes, unit) {
  const step = Math.max(0, Math.min(prefixes.length - 1, Math.floor(Math.log10(number * 1.0005 || 1) / 3)));
  return `${Number((number / 1000 ** step).toPrecision(3))} ${prefixes[step]}${unit}`.trim();
}

const amount = (number, unit) => scaled(number, ["", "k", "M", "G", "T", "P"], unit);
const duration = (seconds) => (seconds === null ? "" : scaled(seconds * 1e6, ["µ", "m", ""], "s"));
const percent = (share) => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const cut = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);
const place = ([file, line]) => `${file.split("/").pop()}:${line}`;
