// What every screen does: confirm an action, answer a dropped file, and follow the root.
// Labels and file names reach the page only as text nodes, never as markup.
"use strict";

const REFRESH = 2000; // Milliseconds between a page's requests for news.
const $ = (id) => document.getElementById(id);
const percent = (share) => `${(100 * share).toFixed(1)}%`;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

async function post(action, body) {
  const reply = await fetch(`/${action}`, { method: "POST", body }).catch(() => {
    throw new Error("The server does not answer. Is Shardline still running?");
  });
  const answer = await reply.json();
  if (!reply.ok) throw new Error(answer.error);
  return answer;
}

localStorage.browser ??= crypto.randomUUID();
const call = (action, body) => post(action, JSON.stringify({ who: $("who").value, browser: localStorage.browser, ...body }));

$("who").value = localStorage.who || $("who").value;
$("who").onchange = () => {
  localStorage.who = $("who").value;
  $("who").blur();
};

// Says what an undo has done, given the server's answer.
function effectOfUndo({ images, overruledBy }) {
  if (overruledBy.length) {
    return `${images ? `Undone for ${images} only` : "Nothing changed"}: a later decision by ${overruledBy.join(", ")} stands.`;
  }
  return images ? "Undone." : "Nothing changed: that decision had been taken back already.";
}

// Asks whether to do what a button offers. Only an undo needs no reason.
function confirmAction({ dataset, textContent }) {
  $("question").textContent = `${textContent}?`;
  $("confirm").textContent = textContent;
  $("effect").textContent = dataset.effect;
  Object.assign($("command"), { textContent: dataset.command, hidden: !dataset.command });
  Object.assign($("reason"), { value: "", required: !dataset.undo });
  $("why").hidden = Boolean(dataset.undo);
  $("refusal").textContent = "";
  $("confirming").onsubmit = async (event) => {
    event.preventDefault();
    $("confirm").disabled = true;
    try {
      if (dataset.undo) {
        sessionStorage.said = effectOfUndo(await call("undo", { entry: Number(dataset.undo) }));
        location.reload();
      } else {
        location.assign((await call("act", { ...JSON.parse(dataset.act), reason: $("reason").value })).go);
      }
    } catch (error) {
      $("refusal").textContent = error.message;
      $("confirm").disabled = false;
    }
  };
  $("confirm").disabled = false;
  $("confirming").showModal();
}

if (sessionStorage.said) {
  document.querySelector("header")?.append(element("p", { role: "status" }, element("b", {}, sessionStorage.said)));
  delete sessionStorage.said;
}

document.addEventListener("click", (event) => {
  const { target, clientX: x, clientY: y } = event;
  if (target.matches("[data-act], [data-undo]")) confirmAction(target);
  if (target.matches("[data-close]")) target.closest("dialog").close("");
  const box = target.getBoundingClientRect();
  const isBeside = x < box.left || x > box.right || y < box.top || y > box.bottom;
  if (target.matches("dialog") && isBeside && event.detail === 1) target.close("");
});

let lastFile = null;
async function showAnswer(file) {
  lastFile = file;
  $("answer").textContent = "Looking…";
  $("answerNotes").textContent = file.name;
  $("answerPictures").replaceChildren();
  $("answering").showModal();
  const { prediction, plain, heat, message } = await post("answer", file).catch((error) => error);
  if (file !== lastFile) return;
  if (!prediction) return ($("answer").textContent = message);
  $("answer").textContent = prediction.labels ? prediction.labels.join(", ") || "(none)" : prediction.label;
  $("answerNotes").textContent = [
    file.name,
    (prediction.top ?? []).map(({ label, probability }) => `${label} ${percent(probability)}`).join(", "),
    prediction.anomaly_score != null && `Anomaly score ${prediction.anomaly_score.toFixed(2)}`,
    prediction.needs_review ? `Needs review: ${prediction.reason}.` : "Needs no review.",
  ].filter(Boolean).join(". ");
  $("answerPictures").append(element("img", { src: plain, alt: "The file" }), element("img", { src: heat, alt: "Its heat map" }));
}

$("try").onclick = () => $("file").click();
$("file").onchange = () => {
  if ($("file").files.length) showAnswer($("file").files[0]);
  $("file").value = "";
};
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  if (event.dataTransfer.files.length) showAnswer(event.dataTransfer.files[0]);
};

// A live page asks for itself again, and takes over the answer if that differs. The focus stays.
async function follow(page, shown) {
  try {
    const reply = document.hidden ? null : await fetch(location.href);
    const fresh = reply?.ok && new DOMParser().parseFromString(await reply.text(), "text/html").querySelector("main");
    if (fresh && fresh.innerHTML !== shown && !document.querySelector("dialog[open]")) {
      const start = (node) => node.cloneNode().outerHTML;
      const focused = page.contains(document.activeElement) && start(document.activeElement);
      page.innerHTML = shown = fresh.innerHTML;
      [...page.querySelectorAll("a, button, table")].find((node) => start(node) === focused)?.focus({ preventScroll: true });
    }
  } finally {
    setTimeout(() => follow(page, shown).catch(() => {}), REFRESH);
  }
}

const livePage = document.querySelector("[data-live]");
if (livePage) setTimeout((shown) => follow(livePage, shown).catch(() => {}), REFRESH, livePage.innerHTML);
