// Labels and file names reach the page only as text nodes, never as markup.
"use strict";

const QUEUES = {
  captured: "Captured", sample: "Random sample", suspects: "Suspect labels",
  copies: "Copies that differ", unlabelled: "Unlabelled",
};
const MOST_HEADINGS = 8; // With more classes on a page, each card names its own.
const $ = (id) => document.getElementById(id);

const asked = { queue: null, only: null, like: [], offset: 0 };
let view = null; // The server's last answer.
let items = []; // Those of the view, in the order of the grid.
let focus = 0;
let selected = new Set();
let showsHeat = false;
const saved = []; // The log's entries that this page has made, for undoing.

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const shown = (names) => names.join(", ") || "(none)";
const counted = (count) => count.toLocaleString("en");

function say(text, isBad = false) {
  Object.assign($("status"), { textContent: text, className: isBad ? "bad" : "" });
}

async function call(action, body) {
  const request = { method: "POST", body: JSON.stringify({ who: $("who").value, ...body }) };
  const reply = await fetch(action, request).catch(() => {
    throw new Error("The server does not answer. Is `shardline review` still running?");
  });
  const answer = await reply.json();
  if (!reply.ok) throw new Error(answer.error);
  return answer;
}

// One thing at a time, so that a quick second key acts on the image that comes next.
let turn = Promise.resolve();
function inTurn(work) {
  turn = turn.then(work).catch((error) => say(error.message, true));
}

// Drawing

async function load(changes = {}) {
  view = await call("view", { ...asked, ...changes });
  Object.assign(asked, changes, { queue: view.queue, offset: view.offset });
  $("who").value ||= localStorage.who || view.user;
  const groups = Map.groupBy(view.items, (item) => (asked.like.length ? "" : shown(item.suggested)));
  items = [...groups.values()].flat();
  if (Object.keys(changes).length) focus = 0;
  selected = new Set(items.map((item) => item.id).filter((id) => selected.has(id)));
  const hasHeadings = !asked.like.length && groups.size <= MOST_HEADINGS;
  $("grid").replaceChildren(...[...groups].flatMap(([name, members]) => [
    ...(hasHeadings || asked.like.length ? [element("h2", {}, name || "The most alike first")] : []),
    ...members.map((item) => card(item, !hasHeadings)),
  ]));
  if (!items.length) $("grid").append(element("p", {}, "Nothing waits here."));
  drawHeader();
  moveTo(focus);
}

function drawHeader() {
  $("queues").replaceChildren(...Object.entries(view.queues).map(([name, count]) => element("button", {
    ariaPressed: name === view.queue && !asked.like.length,
    onclick: () => inTurn(() => openQueue(name)),
  }, `${QUEUES[name]} ${counted(count)}`)));
  const options = view.suggestions.map(([names, count]) =>
    new Option(`${shown(names)} (${counted(count)})`, JSON.stringify(names)));
  $("only").replaceChildren(new Option("All classes", "null"), ...options);
  $("only").value = JSON.stringify(asked.only);
  $("place").textContent = [
    view.count && `${counted(view.offset + 1)} to ${counted(view.offset + items.length)} of ${counted(view.count)}.`,
    view.toCome && `${counted(view.toCome)} more are being looked at.`,
    view.problems && `${counted(view.problems)} could not be read: ${view.firstProblems[0]}`,
  ].filter(Boolean).join(" ");
}

function card(item, namesClass) {
  const isDisputed = item.given && shown(item.given) !== shown(item.suggested);
  const caption = element("figcaption", {},
    isDisputed ? element("b", { className: "bad" }, `now ${shown(item.given)}`) : "",
    namesClass ? element("b", {}, shown(item.suggested)) : "",
    element("small", {}, item.note));
  const picture = element("img", { src: `picture/small/${item.id}`, alt: item.path, loading: "lazy" });
  item.card = element("figure", { role: "option", title: item.path }, picture, caption);
  item.card.onclick = (event) => {
    const at = items.indexOf(item);
    if (event.ctrlKey || event.metaKey || (at === focus && !event.shiftKey)) toggle(item);
    moveTo(at, event.shiftKey);
  };
  return item.card;
}

let pause = null;
function moveTo(place, extendsSelection = false) {
  const from = focus;
  focus = Math.max(0, Math.min(items.length - 1, place));
  if (extendsSelection) {
    items.slice(Math.min(from, focus), Math.max(from, focus) + 1).forEach(({ id }) => selected.add(id));
  }
  items.forEach((item, at) => {
    item.card.classList.toggle("focus", at === focus);
    item.card.ariaSelected = selected.has(item.id);
  });
  const item = items[focus];
  $("detail").hidden = !item;
  if (!item) return;
  item.card.scrollIntoView({ block: "nearest" });
  $("about").textContent = [
    item.path, `Suggested: ${shown(item.suggested)}`, item.given && `Now: ${shown(item.given)}`, item.note,
  ].filter(Boolean).join("\n");
  $("large").src = `picture/large/${item.id}`;
  $("nearest").replaceChildren();
  clearTimeout(pause); // These two take the model, so they wait until the focus rests.
  pause = setTimeout(() => drawEvidence(item).catch((error) => say(error.message, true)), 250);
}

async function drawEvidence(item) {
  if (showsHeat) $("large").src = `picture/heat/${item.id}`;
  const nearest = await call("nearest", { like: [item.id] });
  if (item !== items[focus]) return;
  $("nearest").replaceChildren(...nearest.items.map(({ id, path, label }) => element("figure", { title: path },
    element("img", { src: `picture/small/${id}`, alt: path }),
    element("figcaption", {}, element("span", {}, label)))));
}

// Acting

function toggle({ id }) {
  if (!selected.delete(id)) selected.add(id);
}

const targets = () => (selected.size ? items.filter(({ id }) => selected.has(id)) : items.slice(focus, focus + 1));
const openQueue = (queue) => load({ queue, only: null, like: [], offset: 0 });

async function decide(labelsOf, chosen = targets()) {
  if (!chosen.length) return;
  say("Saving…");
  const labels = Object.fromEntries(chosen.map((item) => [item.id, labelsOf(item)]));
  const { entry } = await call("decide", { labels }).catch((error) => {
    throw new Error(`Not saved. ${error.message}`);
  });
  saved.push(entry);
  const names = new Set(Object.values(labels).map((one) => (one ? shown(one) : "left out")));
  say(`Saved ${chosen.length}: ${[...names].slice(0, 3).join("; ")}${names.size > 3 ? "; …" : ""}.`);
  const next = items.slice(focus).find((item) => !chosen.includes(item));
  await load();
  const at = items.findIndex(({ id }) => id === next?.id);
  if (at >= 0) moveTo(at);
}

async function undo() {
  if (!saved.length) return say("There is nothing to undo.");
  await call("undo", { entry: saved.at(-1) });
  saved.pop();
  say("Undone.");
  await load();
}

// Asks for one of some choices, which typing narrows. `offer` may add one for what was typed.
function choose(question, choices, offer = () => []) {
  let matches = [];
  let at = 0;
  const draw = () => {
    $("choices").replaceChildren(...matches.map((choice, place) => element("div", {
      role: "option", ariaSelected: place === at, onclick: () => $("choosing").close(place),
    }, choice.text)));
    $("choices").children[at]?.scrollIntoView({ block: "nearest" });
  };
  $("name").oninput = () => {
    const typed = $("name").value.trim();
    const place = ({ text }) => text.toLowerCase().indexOf(typed.toLowerCase());
    const order = (a, b) => place(a) - place(b) || (typed ? a.text.length - b.text.length : 0);
    matches = [...choices.filter((choice) => place(choice) >= 0).sort(order), ...offer(typed)];
    at = 0;
    draw();
  };
  $("name").onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step) at = (at + step + matches.length) % matches.length;
    else if (event.key === "Enter" && !event.isComposing) $("choosing").close(at);
    else return;
    event.preventDefault();
    event.stopPropagation();
    draw();
  };
  $("asking").textContent = question;
  $("name").value = $("choosing").returnValue = "";
  $("choosing").showModal();
  $("name").oninput();
  return new Promise((resolve) => {
    $("choosing").onclose = () => {
      $("name").blur();
      resolve(matches[$("choosing").returnValue]);
    };
  });
}

// It opens at once, and not in turn, or the letters that follow would be taken for commands.
function relabel() {
  const known = view.classes.map((name) => ({ text: name, name }));
  const offer = (name) => (name && !view.classes.includes(name) ? [{ text: `Make the class “${name}”`, name }] : []);
  const answer = choose(view.hasLists ? "Add or remove the class" : "Label as", known, offer);
  inTurn(async () => {
    const choice = await answer;
    if (!choice) return;
    if (!view.hasLists) return decide(() => [choice.name]);
    const chosen = targets();
    const removes = chosen.every(({ suggested }) => suggested.includes(choice.name));
    for (const item of chosen) {
      item.suggested = item.suggested.filter((name) => name !== choice.name).concat(removes ? [] : choice.name);
      item.card.querySelector("small").textContent = shown(item.suggested);
    }
    moveTo(focus);
    say("Enter saves these labels.");
  });
}

function filter() {
  const all = view.suggestions.map(([names]) => ({ text: shown(names), names }));
  const answer = choose("Show only", [{ text: "All classes", names: null }, ...all]);
  inTurn(async () => {
    const choice = await answer;
    if (choice) await load({ only: choice.names, offset: 0 });
  });
}

function selectClass() {
  const isAlike = (item) => asked.like.length || shown(item.suggested) === shown(items[focus].suggested);
  items.filter(isAlike).forEach(({ id }) => selected.add(id));
  moveTo(focus);
}

async function findAlike() {
  const like = targets().map(({ id }) => id);
  if (!like.length) return;
  say("Searching…");
  selected.clear();
  await load({ like, only: null, offset: 0 });
  say("Esc goes back to the queue.");
}

function nextQueue() {
  const names = Object.keys(view.queues).filter((name) => view.queues[name] || name === view.queue);
  return openQueue(names[(names.indexOf(view.queue) + 1) % names.length] ?? null);
}

// The card in the next row, up or down, that is nearest to the one in focus.
function rowStep(direction) {
  const box = (item) => item.card.getBoundingClientRect();
  const own = box(items[focus]);
  const distance = (item) => 10 * Math.abs(box(item).top - own.top) + Math.abs(box(item).left - own.left) / 100;
  const beyond = items.filter((item) => direction * (box(item).top - own.top) > 1);
  return beyond.length ? items.indexOf(beyond.reduce((a, b) => (distance(b) < distance(a) ? b : a))) : focus;
}

// By key: the button's title if it has one, and what it does.
const ACTIONS = {
  Enter: ["Accept", () => decide((item) => item.suggested)],
  l: ["Label…", relabel],
  k: ["Keep label", () => decide((item) => item.given, targets().filter((item) => item.given))],
  x: ["Leave out", () => decide(() => null)],
  u: ["Undo", undo],
  " ": ["Select", () => items.length && (toggle(items[focus]), moveTo(focus))],
  a: ["Select class", selectClass],
  h: ["Heat map", () => ((showsHeat = !showsHeat), moveTo(focus))],
  s: ["Similar", findAlike],
  c: ["Class…", filter],
  q: ["Queue", nextQueue],
  p: ["‹", () => load({ offset: Math.max(0, view.offset - view.perPage) })],
  n: ["›", () => load({ offset: view.offset + view.perPage })],
  Escape: ["", () => (selected.size ? (selected.clear(), moveTo(focus)) : openQueue(view.queue))],
  ArrowLeft: ["", (event) => moveTo(focus - 1, event.shiftKey)],
  ArrowRight: ["", (event) => moveTo(focus + 1, event.shiftKey)],
  ArrowUp: ["", (event) => items.length && moveTo(rowStep(-1), event.shiftKey)],
  ArrowDown: ["", (event) => items.length && moveTo(rowStep(1), event.shiftKey)],
};

function perform(action, event) {
  if (view && (action === relabel || action === filter)) action();
  else inTurn(() => action(event));
}

document.onkeydown = (event) => {
  const [, action] = ACTIONS[event.key.length > 1 ? event.key : event.key.toLowerCase()] ?? [];
  const isTyping = $("choosing").open || event.target === $("who") || event.target === $("only");
  if (!action || isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  if (!event.repeat || event.key.startsWith("Arrow")) perform(action, event);
};

for (const [key, [title, action]] of Object.entries(ACTIONS)) {
  const hint = element("kbd", {}, key === " " ? "Space" : key[0].toUpperCase() + key.slice(1));
  if (title) $("actions").append(element("button", { onclick: (event) => perform(action, event) }, title, hint));
}
$("only").onchange = () => {
  const only = JSON.parse($("only").value);
  $("only").blur();
  inTurn(() => load({ only, offset: 0 }));
};
$("who").onchange = () => {
  localStorage.who = $("who").value;
  $("who").blur();
};

// The counts follow the queues as they fill. The grid changes under nobody's hands, unless it is empty.
setInterval(() => inTurn(async () => {
  if (!items.length) return load();
  const { queues, toCome, problems, firstProblems } = await call("view", { queue: view.queue });
  Object.assign(view, { queues, toCome, problems, firstProblems });
  if (document.activeElement !== $("only")) drawHeader();
}), 3000);
inTurn(() => load());
