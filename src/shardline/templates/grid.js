// The grid of "Review" and "Images". A card keeps its place until the person asks for another page.
"use strict";

const QUEUES = {
  captured: "Captured", sample: "Random sample", suspects: "Suspect labels",
  copies: "Copies that differ", unlabelled: "Unlabelled",
};
const MOST_HEADINGS = 8; // With more classes on a page, each card names its own.
const THUMBNAIL_WAIT = 1000; // Milliseconds for which a new grid waits for all its pictures.

const filters = JSON.parse($("tools").dataset.filters ?? "null"); // Only "Images" has them.
const asked = { filters, queue: null, only: null, like: [], offset: 0, shares: false };
let view = null; // The server's last answer.
let items = []; // The view's items, in the order of the grid.
let focus = 0;
let selected = new Set();
let showsHeat = false;
let isBusy = false; // Whether the grid is about to change.
let changes = 0; // Counts the actions, so that news from before the last one can be dropped.
const edits = new Map(); // For a multi-label task: the unsaved labels, by image id.
const SAVED = `saved ${$("top").dataset.visit}`;
const saved = JSON.parse(sessionStorage[SAVED] ?? "[]"); // The log's entries that this tab has made.
const rememberSaved = () => (sessionStorage[SAVED] = JSON.stringify(saved));

const shown = (names) => (names ? names.join(", ") || "(none)" : "left out");
const headingOf = (item) => item.group || shown(item.suggested);
const labelsOf = (item) => edits.get(item.id) ?? (item.decided ? item.decided.labels : item.suggested);
const isDone = (item) => Boolean(!filters && item.decided);
const counted = (count) => count.toLocaleString("en");
const images = (count) => `${counted(count)} image${count === 1 ? "" : "s"}`;

function say(text, isBad = false) {
  Object.assign($("status"), { textContent: text, className: isBad ? "down" : "" });
}

// Does one thing at a time. Input that comes meanwhile is dropped and not queued, since it would
// act on images that the person has not seen.
async function exclusively(work) {
  if (isBusy) return;
  isBusy = $("grid").ariaBusy = true;
  changes += 1;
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
async function load(wanted = {}, focusOn = null) {
  const next = await call("view", { ...asked, ...wanted });
  const isRanked = (wanted.like ?? asked.like).length > 0;
  const groups = Map.groupBy(next.items, (item) => (isRanked || filters ? "" : headingOf(item)));
  const hasHeadings = !isRanked && !filters && groups.size <= MOST_HEADINGS;
  const cells = [...groups].flatMap(([name, members]) => [
    ...(hasHeadings || isRanked ? [element("h2", { ariaHidden: true }, name || "The most alike first")] : []),
    ...members.map((item) => card(item, !hasHeadings)),
  ]);
  const ordered = [...groups.values()].flat();
  const place = Math.max(0, ordered.findIndex(({ id }) => id === focusOn));
  const loading = ordered.map(({ picture }) => picture.decode().catch(() => {}));
  const timeout = new Promise((resolve) => setTimeout(resolve, THUMBNAIL_WAIT));
  await Promise.all([loading[place], Promise.race([Promise.all(loading), timeout])]);

  [view, items] = [next, ordered];
  Object.assign(asked, wanted, { queue: view.queue, offset: view.offset });
  selected = new Set(items.map((item) => item.id).filter((id) => selected.has(id)));
  $("grid").replaceChildren(...cells);
  markDecided(items, view.decided);
  drawCounts();
  moveTo(place);
}

function drawCounts() {
  if (!filters && document.activeElement !== $("only")) {
    for (const button of $("queues").children) { // They are not replaced, so they keep the focus.
      button.textContent = `${QUEUES[button.value]} ${counted(view.queues[button.value])}`;
      button.ariaPressed = button.value === view.queue && !asked.like.length;
    }
    const options = view.suggestions.map(([names, count]) =>
      new Option(`${shown(names)} (${counted(count)})`, JSON.stringify(names)));
    $("only").replaceChildren(new Option("All classes", "null"), ...options);
    $("only").value = JSON.stringify(asked.only);
  }
  const others = Object.entries(view.others ?? {}).map(([who, count]) => `${who} has ${images(count)} on the screen.`);
  $("empty").hidden = items.length > 0;
  $("share").hidden = !others.length;
  $("whyEmpty").textContent = others.join(" ") || view.note || (filters ? "No image matches." : "Nothing waits here.");
  $("place").textContent = [
    items.length && `${counted(view.offset + 1)} to ${counted(view.offset + items.length)} of ${counted(view.count)}.`,
    ...(items.length ? [view.note, ...others] : []),
    view.problems && `${counted(view.problems)} could not be read: ${view.firstProblems[0]}`,
  ].filter(Boolean).join(" ");
}

function card(item, namesClass) {
  item.namesClass = namesClass;
  item.picture = element("img", { src: `/picture/small/${item.id}`, alt: item.path });
  item.card = element("figure", { role: "option", id: `card-${item.id}`, title: item.path }, item.picture, element("figcaption"));
  item.card.onclick = (event) => {
    if (isBusy) return;
    if (event.ctrlKey || event.metaKey) toggle(item);
    else if (!event.shiftKey) selected.clear();
    moveTo(items.indexOf(item), event.shiftKey);
  };
  return item.card;
}

function drawCaption(item) {
  const isDisputed = item.given && shown(item.given) !== shown(item.suggested);
  let [title, className, note] = [item.namesClass ? headingOf(item) : "", "", item.note];
  if (isDisputed) [title, className] = [`now ${shown(item.given)}${title && `; ${title}?`}`, "down"];
  if (item.decided) [title, className, note] = [`✓ ${shown(item.decided.labels)}`, "up", `by ${item.decided.who}`];
  if (edits.has(item.id)) note = unsaved(item);
  item.card.classList.toggle("done", isDone(item));
  item.card.lastChild.replaceChildren(title && element("b", { className }, title), element("small", {}, note));
}

// Shows on some cards who has decided what. `decided` lacks the images that nobody has decided on.
function markDecided(some, decided) {
  for (const item of some) {
    item.decided = decided[item.id];
    drawCaption(item);
  }
}

const unsaved = (item) => `Not saved: ${shown(labelsOf(item))}`;

let pause = null;
function moveTo(place, extendsSelection = false) {
  const from = focus;
  focus = Math.max(0, Math.min(items.length - 1, place));
  if (extendsSelection) {
    items.slice(Math.min(from, focus), Math.max(from, focus) + 1).filter((item) => !isDone(item)).forEach(({ id }) => selected.add(id));
  }
  items.forEach((item, at) => {
    item.card.classList.toggle("focus", at === focus);
    item.card.ariaSelected = selected.has(item.id);
  });
  $("grid").ariaActiveDescendantElement = items[focus]?.card ?? null;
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
    selected.size && "1 selected", item.path, !filters && (item.group || `Suggested: ${shown(item.suggested)}`),
    edits.has(item.id) && unsaved(item), item.given && `In the dataset: ${shown(item.given)}`,
    item.decided && `Decided by ${item.decided.who}: ${shown(item.decided.labels)}`, item.note,
  ].filter(Boolean).join("\n");
  // An <img> goes on showing its last picture until the next has arrived, so each gets a new one.
  const large = element("img", { id: "large", src: `/picture/large/${item.id}`, alt: item.path });
  large.style.backgroundImage = `url(/picture/small/${item.id})`;
  $("large").replaceWith(large);
  $("nearest").replaceChildren();
  // The heat map and the nearest images need the model, so they wait until the focus stops moving.
  pause = setTimeout(() => drawEvidence(item).catch((error) => $("nearest").replaceChildren(error.message)), 250);
}

async function drawEvidence(item) {
  if (showsHeat) $("large").src = `/picture/heat/${item.id}`;
  const nearest = await call("nearest", { like: [item.id] });
  if (item !== targets()[0]) return;
  $("nearest").replaceChildren(...nearest.items.map(({ id, path, label }) => element("figure", { title: path },
    element("img", { src: `/picture/small/${id}`, alt: path }),
    element("figcaption", {}, element("span", {}, label)))));
}

// Acting

function toggle({ id }) {
  if (!selected.delete(id)) selected.add(id);
}

const targets = () => (selected.size ? items.filter(({ id }) => selected.has(id)) : items.slice(focus, focus + 1));
const openQueue = (queue) => load({ queue, only: null, like: [], offset: 0, shares: false });

async function decide(labelsFor, chosen = targets()) {
  if (!chosen.length) return;
  if (chosen.some(({ picture }) => !picture.complete)) {
    throw new Error("Not saved. Some of these images have not been shown yet.");
  }
  say("Saving…");
  const labels = Object.fromEntries(chosen.map((item) => [item.id, labelsFor(item)]));
  // In a queue, another person's decision stands. Among the images it can be corrected.
  const mayChange = ({ decided }) => decided && (filters || saved.includes(decided.entry));
  const seen = Object.fromEntries(chosen.filter(mayChange).map(({ id, decided }) => [id, decided.entry]));
  const { entry, skipped, decided } = await call("decide", { labels, seen }).catch((error) => {
    throw new Error(`Not saved. ${error.message}`);
  });
  if (entry) saved.push(entry);
  rememberSaved();
  chosen.forEach(({ id }) => (edits.delete(id), selected.delete(id)));
  markDecided(chosen, decided);
  view.classes = [...new Set([...view.classes, ...Object.values(decided).flatMap((one) => one.labels ?? [])])];
  const firstFew = (texts) => [...new Set(texts)].slice(0, 4).map((text, at) => (at < 3 ? text : "…")).join("; ");
  const done = chosen.filter(({ id }) => !skipped[id]).map(({ id }) => shown(labels[id]));
  const reasons = Object.values(skipped);
  const outcome = [
    done.length && `Saved ${done.length}: ${firstFew(done)}.`,
    reasons.length && `Not saved ${reasons.length}: ${firstFew(reasons)}.`,
  ].filter(Boolean).join(" ");
  const isOpen = (item) => !isDone(item) && !chosen.includes(item);
  const next = filters ? items[focus] : (items.slice(focus).find(isOpen) ?? items.find(isOpen));
  await goToAndSay(next, outcome, reasons.length > 0);
}

// Goes to an image, or to new ones if there is none. The outcome appears when the page takes input again.
async function goToAndSay(item, outcome, isBad, focusOn = null) {
  if (item) moveTo(items.indexOf(item));
  else await load({}, focusOn).catch((error) => Promise.reject(new Error(`${outcome} ${error.message}`)));
  say(outcome, isBad);
}

function accept() {
  if (targets().some((item) => item.group && !item.decided && !edits.has(item.id))) return say("Not saved. Nothing is suggested yet; L gives a label.", true);
  return decide(labelsOf);
}

function toggleHeat() {
  if (!view.model) return say("Heat maps need a model, which `shardline run` trains.", true);
  showsHeat = !showsHeat;
  moveTo(focus);
}

async function undo() {
  if (!saved.length) return say("There is nothing to undo here. The screen “Decisions” has all earlier ones.");
  const effect = await call("undo", { entry: saved.at(-1) });
  saved.pop();
  rememberSaved();
  const theirs = items.filter(({ id }) => effect.ids.includes(id));
  markDecided(theirs, effect.decided);
  await goToAndSay(theirs[0], effectOfUndo(effect), effect.overruledBy.length > 0 || !effect.images, effect.ids[0]);
}

// Opens a dialog of choices that typing filters. `offer` may add a choice for the typed text.
function choose(question, detail, choices, offer = () => []) {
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
  $("having").textContent = detail;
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

function presentLabels(item) {
  if (item.decided || edits.has(item.id)) return shown(labelsOf(item));
  if (item.given) return shown(item.given);
  return item.group ? "no label" : `no label, ${shown(item.suggested)} suggested`;
}

// `relabel` and `filter` open their dialog even while the page is busy. Otherwise the letters typed
// next would be taken for commands.
async function relabel() {
  const chosen = isBusy ? null : targets();
  if (chosen?.length === 0) return;
  const known = view.classes.map((name) => ({ text: name, name }));
  const offer = (name) => (name && !view.classes.includes(name) ? [{ text: `Make the class “${name}”`, name }] : []);
  const count = images(chosen?.length ?? 0);
  const having = [...Map.groupBy(chosen ?? [], presentLabels)].map(([name, members]) => `${name} (${members.length})`);
  const question = view.hasLists ? `Add or remove a class on ${count}` : `Label ${count} as`;
  const choice = await choose(question, `Now: ${having.join("; ")}`, known, offer);
  if (!choice) return;
  if (!chosen) return say("Not saved. The images were changing; look at them, and choose again.", true);
  if (!view.hasLists) return exclusively(() => decide(() => [choice.name], chosen));
  const removes = chosen.every((item) => labelsOf(item)?.includes(choice.name));
  for (const item of chosen) {
    edits.set(item.id, (labelsOf(item) ?? []).filter((name) => name !== choice.name).concat(removes ? [] : choice.name));
    drawCaption(item);
  }
  drawPreview();
  say("Enter saves these labels.");
}

async function filter() {
  const all = view.suggestions.map(([names]) => ({ text: shown(names), names }));
  const choice = await choose("Show only", "", [{ text: "All classes", names: null }, ...all]);
  if (choice) exclusively(() => load({ only: choice.names, offset: 0 }));
}

function selectClass() {
  const isAlike = (item) => asked.like.length || headingOf(item) === headingOf(items[focus]);
  items.filter((item) => isAlike(item) && !isDone(item)).forEach(({ id }) => selected.add(id));
  moveTo(focus);
}

async function findAlike() {
  const like = targets().map(({ id }) => id);
  if (!like.length) return;
  say("Searching…");
  selected.clear();
  await load({ like, only: null, offset: 0 });
  say("Esc goes back.");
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
  Enter: [filters ? "Confirm" : "Accept", accept],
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
  p: ["Previous", () => load({ offset: Math.max(0, view.offset - view.perPage) })],
  n: ["Next", () => load({ offset: view.offset + items.filter((item) => !isDone(item)).length })],
  Escape: ["Back", () => (selected.size ? (selected.clear(), moveTo(focus)) : openQueue(view.queue))],
  ArrowLeft: ["", (event) => moveTo(focus - 1, event.shiftKey)],
  ArrowRight: ["", (event) => moveTo(focus + 1, event.shiftKey)],
  ArrowUp: ["", (event) => items.length && moveTo(rowStep(-1), event.shiftKey)],
  ArrowDown: ["", (event) => items.length && moveTo(rowStep(1), event.shiftKey)],
};

if (filters) for (const key of ["k", "c", "q"]) delete ACTIONS[key];

function perform(action, event) {
  if (!view) return;
  if (action === relabel || action === filter) action();
  else exclusively(() => action(event));
}

document.onkeydown = (event) => {
  const [, action] = ACTIONS[event.key.length > 1 ? event.key : event.key.toLowerCase()] ?? [];
  const isTyping = document.querySelector("dialog[open]") || event.target.matches("input, select");
  if (!action || isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  const isOnButton = event.target.matches("button, a");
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

$("queues")?.append(...Object.entries(QUEUES).map(([value, title]) => button(() => openQueue(value), { value }, title)));
for (const [key, [title, action]] of Object.entries(ACTIONS)) {
  const hint = element("kbd", {}, key === " " ? "Space" : key === "Escape" ? "Esc" : key[0].toUpperCase() + key.slice(1));
  if (title) $("actions").append(button(action, { value: key }, title, hint));
}
$("share").onclick = () => exclusively(() => load({ shares: true }));
$("tools").onchange = ({ target }) => {
  if (filters) return target.matches("select") && target.form.requestSubmit();
  const only = JSON.parse(target.value);
  target.blur();
  exclusively(() => load({ only, offset: 0 }));
};

// Updates the counts, and marks what other people have decided. It changes the images only if none
// is left to work on, so that they never move under the pointer.
async function refresh() {
  if (!view) return exclusively(load);
  const before = changes;
  const news = await call("view", { ...asked, shown: items.map(({ id }) => id) });
  if (isBusy || changes !== before || document.querySelector("dialog[open]")) return;
  if (!items.length && news.count) return exclusively(load);
  if (view.model !== news.model) say(`The suggestions now come from model ${news.model}, from the next page on.`);
  const { queues, suggestions, others, classes, model, note, problems, firstProblems } = news;
  Object.assign(view, { queues, suggestions, others, classes, model, note, problems, firstProblems });
  markDecided(items, news.decided);
  drawCounts();
}

async function keepRefreshing() {
  await refresh().catch((error) => say(error.message, true));
  setTimeout(keepRefreshing, items.length ? REFRESH : REFRESH / 4);
}

// The images on this screen are free for other reviewers once the page is left.
window.onpagehide = () => navigator.sendBeacon("/view", JSON.stringify({ browser: localStorage.browser, shown: [] }));
keepRefreshing();
