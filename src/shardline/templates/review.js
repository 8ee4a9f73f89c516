// Labels and file names reach the page only as text nodes, never as markup.
"use strict";

const QUEUES = {
  captured: "Captured", sample: "Random sample", suspects: "Suspect labels",
  copies: "Copies that differ", unlabelled: "Unlabelled",
};
const MOST_HEADINGS = 8; // With more classes on a page, each card names its own.
const THUMBNAIL_WAIT = 1000; // Milliseconds for which a new grid waits for all its pictures.
const $ = (id) => document.getElementById(id);

const asked = { queue: null, only: null, like: [], offset: 0 };
let view = null; // The server's last answer.
let items = []; // The view's items, in the order of the grid.
let focus = 0;
let selected = new Set();
let showsHeat = false;
let isBusy = false; // Whether the grid is about to change.
const saved = []; // The log's entries that this page has made, for undoing.
const edits = new Map(); // For a multi-label task: the unsaved labels, by image id.

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const shown = (names) => names.join(", ") || "(none)";
const headingOf = (item) => item.group || shown(item.suggested);
const labelsOf = (item) => edits.get(item.id) ?? item.suggested;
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

// Does one thing at a time. Input that comes meanwhile is dropped and not queued, since it would
// act on images that the person has not seen.
async function exclusively(work) {
  if (isBusy) return;
  isBusy = $("grid").ariaBusy = true;
  try {
    await work();
  } catch (error) {
    say(error.message, true);
  } finally {
    isBusy = $("grid").ariaBusy = false;
  }
}

// Drawing

// `focusOn` is the id of the image to go to, if the new grid has it.
async function load(changes = {}, focusOn = null) {
  const next = await call("view", { ...asked, ...changes });
  const isRanked = (changes.like ?? asked.like).length > 0;
  const groups = Map.groupBy(next.items, (item) => (isRanked ? "" : headingOf(item)));
  const hasHeadings = !isRanked && groups.size <= MOST_HEADINGS;
  const cells = [...groups].flatMap(([name, members]) => [
    ...(hasHeadings || isRanked ? [element("h2", {}, name || "The most alike first")] : []),
    ...members.map((item) => card(item, !hasHeadings)),
  ]);
  const ordered = [...groups.values()].flat();
  let place = ordered.findIndex(({ id }) => id === focusOn);
  if (place < 0) place = Object.keys(changes).length ? 0 : Math.min(focus, ordered.length - 1);
  const loading = ordered.map(({ picture }) => picture.decode().catch(() => {}));
  const timeout = new Promise((resolve) => setTimeout(resolve, THUMBNAIL_WAIT));
  await Promise.all([loading[place], Promise.race([Promise.all(loading), timeout])]);

  [view, items] = [next, ordered];
  Object.assign(asked, changes, { queue: view.queue, offset: view.offset });
  $("who").value ||= localStorage.who || view.user;
  selected = new Set(items.map((item) => item.id).filter((id) => selected.has(id)));
  $("grid").replaceChildren(...cells);
  if (!items.length) $("grid").append(element("p", {}, "Nothing waits here."));
  drawHeader();
  moveTo(place);
}

function drawHeader() {
  for (const button of $("queues").children) { // They are not replaced, so they keep the focus.
    button.textContent = `${QUEUES[button.value]} ${counted(view.queues[button.value])}`;
    button.ariaPressed = button.value === view.queue && !asked.like.length;
  }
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
    namesClass ? element("b", {}, headingOf(item)) : "",
    element("small", {}, edits.has(item.id) ? unsaved(item) : item.note));
  item.picture = element("img", { src: `picture/small/${item.id}`, alt: item.path });
  item.card = element("figure", { role: "option", title: item.path }, item.picture, caption);
  item.card.onclick = (event) => {
    if (isBusy) return;
    if (event.ctrlKey || event.metaKey) toggle(item);
    else if (!event.shiftKey) selected.clear();
    moveTo(items.indexOf(item), event.shiftKey);
  };
  return item.card;
}

const unsaved = (item) => `Not saved: ${shown(labelsOf(item))}`;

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
  items[focus]?.card.scrollIntoView({ block: "nearest" });
  drawPreview();
}

// The side panel shows exactly the images that a decision would apply to.
function drawPreview() {
  const chosen = targets();
  clearTimeout(pause);
  $("detail").hidden = chosen.length !== 1;
  $("selection").hidden = chosen.length < 2;
  $("howMany").textContent = `${chosen.length} selected`;
  $("chosen").replaceChildren(...chosen.map(({ picture }) => picture.cloneNode()));
  if (chosen.length !== 1) return;
  const [item] = chosen;
  $("about").textContent = [
    selected.size && "1 selected", item.path, item.group || `Suggested: ${shown(item.suggested)}`,
    edits.has(item.id) && unsaved(item), item.given && `Now: ${shown(item.given)}`, item.note,
  ].filter(Boolean).join("\n");
  // An <img> goes on showing its last picture until the next has arrived, so each gets a new one.
  const large = element("img", { id: "large", src: `picture/large/${item.id}`, alt: item.path });
  large.style.backgroundImage = `url(picture/small/${item.id})`;
  $("large").replaceWith(large);
  $("nearest").replaceChildren();
  // The heat map and the nearest images need the model, so they wait until the focus stops moving.
  pause = setTimeout(() => drawEvidence(item).catch((error) => say(error.message, true)), 250);
}

async function drawEvidence(item) {
  if (showsHeat) $("large").src = `picture/heat/${item.id}`;
  const nearest = await call("nearest", { like: [item.id] });
  if (item !== targets()[0]) return;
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

async function decide(labelsFor, chosen = targets()) {
  if (!chosen.length) return;
  if (chosen.some(({ picture }) => !picture.complete)) {
    throw new Error("Not saved. Some of these images have not been shown yet.");
  }
  say("Saving…");
  const labels = Object.fromEntries(chosen.map((item) => [item.id, labelsFor(item)]));
  const { entry, skipped = {} } = await call("decide", { labels }).catch((error) => {
    throw new Error(`Not saved. ${error.message}`);
  });
  if (entry) saved.push(entry);
  chosen.forEach(({ id }) => (edits.delete(id), selected.delete(id)));
  const firstFew = (texts) => [...new Set(texts)].slice(0, 4).map((text, at) => (at < 3 ? text : "…")).join("; ");
  const done = chosen.filter(({ id }) => !skipped[id]).map(({ id }) => (labels[id] ? shown(labels[id]) : "left out"));
  const reasons = Object.values(skipped);
  const outcome = [
    done.length && `Saved ${done.length}: ${firstFew(done)}.`,
    reasons.length && `Not saved ${reasons.length}: ${firstFew(reasons)}.`,
  ].filter(Boolean).join(" ");
  const next = items.slice(focus).find((item) => !chosen.includes(item));
  await reloadAndSay(outcome, reasons.length > 0, next?.id);
}

function accept() {
  if (targets().some((item) => item.group)) return say("Not saved. Nothing is suggested yet; L gives a label.", true);
  return decide(labelsOf);
}

function toggleHeat() {
  if (!view.hasModel) return say("Heat maps need a model, which `shardline run` trains.", true);
  showsHeat = !showsHeat;
  moveTo(focus);
}

async function undo() {
  if (!saved.length) return say("There is nothing to undo.");
  const { images, overruledBy } = await call("undo", { entry: saved.at(-1) });
  saved.pop();
  const others = overruledBy.join(", ");
  const outcome = others
    ? `${images ? `Undone for ${images} only` : "Nothing changed"}: a later decision by ${others} stands.`
    : images ? "Undone." : "Nothing changed: that decision had been taken back already.";
  await reloadAndSay(outcome, Boolean(others) || !images, items[focus]?.id);
}

// The outcome appears together with the new grid, which is when the page takes input again.
async function reloadAndSay(outcome, isBad, focusOn) {
  await load({}, focusOn).catch((error) => {
    throw new Error(`${outcome} ${error.message}`);
  });
  say(outcome, isBad);
}

// Opens a dialog of choices that typing filters. `offer` may add a choice for the typed text.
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

// `relabel` and `filter` open their dialog even while the page is busy. Otherwise the letters typed
// next would be taken for commands.
async function relabel() {
  const chosen = isBusy ? null : targets();
  const known = view.classes.map((name) => ({ text: name, name }));
  const offer = (name) => (name && !view.classes.includes(name) ? [{ text: `Make the class “${name}”`, name }] : []);
  const choice = await choose(view.hasLists ? "Add or remove the class" : "Label as", known, offer);
  if (!choice) return;
  if (!chosen) return say("Not saved. The images were changing; look at them, and choose again.", true);
  if (!view.hasLists) return exclusively(() => decide(() => [choice.name], chosen));
  const removes = chosen.every((item) => labelsOf(item).includes(choice.name));
  for (const item of chosen) {
    edits.set(item.id, labelsOf(item).filter((name) => name !== choice.name).concat(removes ? [] : choice.name));
    item.card.querySelector("small").textContent = unsaved(item);
  }
  drawPreview();
  say("Enter saves these labels.");
}

async function filter() {
  const all = view.suggestions.map(([names]) => ({ text: shown(names), names }));
  const choice = await choose("Show only", [{ text: "All classes", names: null }, ...all]);
  if (choice) exclusively(() => load({ only: choice.names, offset: 0 }));
}

function selectClass() {
  const isAlike = (item) => asked.like.length || headingOf(item) === headingOf(items[focus]);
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

// Returns the index of the card in the next row, up or down, that is nearest to the one in focus.
function rowStep(direction) {
  const box = (item) => item.card.getBoundingClientRect();
  const own = box(items[focus]);
  const distance = (item) => 10 * Math.abs(box(item).top - own.top) + Math.abs(box(item).left - own.left) / 100;
  const beyond = items.filter((item) => direction * (box(item).top - own.top) > 1);
  return beyond.length ? items.indexOf(beyond.reduce((a, b) => (distance(b) < distance(a) ? b : a))) : focus;
}

// For each keyboard shortcut: its button's title, if it has a button, and its action.
const ACTIONS = {
  Enter: ["Accept", accept],
  l: ["Label…", relabel],
  k: ["Keep label", () => decide((item) => item.given, targets().filter((item) => item.given))],
  x: ["Leave out", () => decide(() => null)],
  u: ["Undo", undo],
  " ": ["Select", () => items.length && (toggle(items[focus]), moveTo(focus))],
  a: ["Select class", selectClass],
  h: ["Heat map", toggleHeat],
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
  if (!view) return;
  if (action === relabel || action === filter) action();
  else exclusively(() => action(event));
}

document.onkeydown = (event) => {
  const [, action] = ACTIONS[event.key.length > 1 ? event.key : event.key.toLowerCase()] ?? [];
  const isTyping = $("choosing").open || event.target === $("who") || event.target === $("only");
  if (!action || isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  const isOnButton = event.target instanceof HTMLButtonElement;
  if (isOnButton && !event.repeat && ["Enter", " "].includes(event.key)) return; // The key presses that button.
  event.preventDefault();
  if (event.repeat && !event.key.startsWith("Arrow")) return;
  if (isOnButton) event.target.blur();
  perform(action, event);
};

// The second click of a double click would act on the next image, so it does nothing. A click also
// leaves the button without the keyboard's focus, so that Enter goes on accepting.
function button(action, properties, ...children) {
  const onclick = (event) => event.detail < 2 && perform(action, event);
  const onmousedown = (event) => (event.preventDefault(), document.activeElement.blur());
  return element("button", { onclick, onmousedown, ...properties }, ...children);
}

$("queues").append(...Object.entries(QUEUES).map(([value, title]) => button(() => openQueue(value), { value }, title)));
for (const [key, [title, action]] of Object.entries(ACTIONS)) {
  const hint = element("kbd", {}, key === " " ? "Space" : key[0].toUpperCase() + key.slice(1));
  if (title) $("actions").append(button(action, {}, title, hint));
}
$("only").onchange = () => {
  const only = JSON.parse($("only").value);
  $("only").blur();
  exclusively(() => load({ only, offset: 0 }));
};
$("who").onchange = () => {
  localStorage.who = $("who").value;
  $("who").blur();
};

// Updates the counts as the queues fill. The grid is reloaded only if it is empty, so that it never
// changes while someone is working on it.
async function refresh() {
  if (!view) return exclusively(load);
  const { queues, count, toCome, problems, firstProblems } = await call("view", { ...asked, only_counts: true });
  if (!items.length && count && !$("choosing").open) return exclusively(load);
  Object.assign(view, { queues, toCome, problems, firstProblems });
  if (document.activeElement !== $("only")) drawHeader();
}

setInterval(() => refresh().catch((error) => say(error.message, true)), 3000);
refresh();
