// The chat. Text reaches the page as text nodes. Only the server's Markdown, which holds no HTML, becomes markup.

import { call, complete } from "./api.js";
import * as chats from "./chats.js";

const $ = (id) => document.getElementById(id);
const REDRAW_MS = 100;

let chat = chats.create();
let attached = [];
/** The index of the question that is being edited. */
let editing = null;
/** The reply under way: `stop` aborts it, and it is saved when `done` settles. */
let running = null;

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

const button = (label, onclick, properties) => make("button", { type: "button", onclick, ...properties }, label);
const picture = (src) => make("img", { src, alt: "An attached picture" });

function copyButton(text) {
  return button("Copy", ({ target }) => {
    // `navigator.clipboard` is missing on a page that came by plain HTTP from another machine.
    const put = (event) => (event.clipboardData.setData("text/plain", text()), event.preventDefault());
    document.addEventListener("copy", put, { once: true });
    document.execCommand("copy");
    target.textContent = "Copied";
    setTimeout(() => (target.textContent = "Copy"), 1500);
  });
}

function fill(element, html) {
  element.innerHTML = html;
  for (const link of element.querySelectorAll("a")) {
    Object.assign(link, { target: "_blank", rel: "noreferrer", title: link.href });
  }
  for (const code of element.querySelectorAll("pre > code")) {
    code.tabIndex = 0;
    code.before(copyButton(() => code.textContent));
  }
  element.className = "markdown";
}

/** Keeps the end in view, unless the reader has scrolled away from it. */
function following(change) {
  const list = $("messages");
  const atEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 60;
  change();
  if (atEnd) list.scrollTop = list.scrollHeight;
}

function question(message, index) {
  const edit = () => {
    [editing, attached, $("text").value] = [index, [...message.pictures], message.content];
    drawComposer();
    $("text").focus();
  };
  return make(
    "article",
    { className: "user", ariaLabel: "You" },
    make("div", { className: "pictures" }, ...message.pictures.map(picture)),
    make("div", { className: "plain" }, message.content),
    make("footer", {}, button("Edit", edit)),
  );
}

function answer(message, index) {
  const thought = make("div", { className: "plain" }, message.reasoning);
  const reasoning = make("details", { hidden: !message.reasoning }, make("summary", {}, "Reasoning"), thought);
  const body = make("div", { className: "plain" }, message.content);
  const retry = index === chat.messages.length - 1 && button("Retry", () => ask(chat.messages.slice(0, index)));
  const note = make("span", { className: "quiet" }, message.note);
  const footer = make("footer", {}, copyButton(() => message.content), retry, note);
  if (message.content) {
    call("/page/markdown", { text: message.content }).then(({ whole }) => following(() => fill(body, whole)));
  }
  const article = make("article", { className: "assistant", ariaLabel: "The model" }, reasoning, body, footer);
  return { article, reasoning, thought, body };
}

function drawMessages() {
  const articles = chat.messages.map((each, at) => (each.role === "user" ? question(each, at) : answer(each, at).article));
  $("messages").replaceChildren(...articles);
  $("messages").scrollTop = $("messages").scrollHeight;
}

function drawComposer() {
  const thumbnails = attached.map((url, index) => {
    const detach = () => (attached.splice(index, 1), drawComposer());
    return button(picture(url), detach, { ariaLabel: "Remove this picture", title: "Remove" });
  });
  $("attached").replaceChildren(...thumbnails);
  $("send").textContent = running ? "Stop" : editing === null ? "Send" : "Send the edit";
  $("messages").ariaBusy = Boolean(running);
}

async function drawChats() {
  const items = (await chats.all()).map(({ id, messages }) => {
    const title = messages[0].content.slice(0, 80) || "A picture";
    const remove = async () => {
      if (!confirm(`Delete the chat "${title}"?`)) return;
      if (id === chat.id) await open(null);
      await chats.remove(id);
      await drawChats();
    };
    const entry = button(title, () => open(id), { ariaCurrent: id === chat.id });
    return make("li", {}, entry, button("×", remove, { ariaLabel: `Delete ${title}` }));
  });
  $("chats").replaceChildren(...items);
}

async function drawPlace() {
  const [, place] = Object.entries(await call("/page/places")).find(([name]) => name === $("model").value) ?? [];
  $("place").textContent = place ? `on ${place}` : "not loaded yet";
}

async function open(id) {
  running?.stop.abort();
  await running?.done;
  [chat, editing] = [(id && (await chats.load(id))) || chats.create(), null];
  if ([...$("model").options].some(({ value }) => value === chat.model)) $("model").value = chat.model;
  history.replaceState(null, "", `#${chat.id}`);
  $("sidebar").hidePopover();
  $("text").focus();
  drawMessages();
  drawComposer();
  await Promise.all([drawChats(), drawPlace()]);
}

function onWire({ role, content, reasoning, pictures = [] }) {
  const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: [...parts, { type: "text", text: content }], reasoning_content: reasoning };
}

/** Renders a growing reply until `isOver`. Blocks that have settled are left alone. */
async function paint(body, message, isOver) {
  let [seen, rest, last] = [0, "", body.appendChild(make("div"))];
  body.className = "";
  while (!isOver()) {
    if (seen < message.content.length) {
      const text = rest + message.content.slice(seen);
      seen = message.content.length;
      const blocks = await call("/page/markdown", { text });
      following(() => {
        if (blocks.settled) {
          fill(last, blocks.settled);
          last = body.appendChild(make("div"));
        }
        fill(last, blocks.open);
      });
      rest = blocks.rest;
    }
    await new Promise((resolve) => setTimeout(resolve, REDRAW_MS));
  }
}

async function stream(messages, reply, view, signal) {
  const effort = $("think").checked ? "medium" : "none";
  const body = { model: $("model").value, messages: messages.map(onWire), reasoning_effort: effort };
  let began;
  let cutShort = "";
  for await (const { choices, usage } of complete(body, signal)) {
    const { content = "", reasoning_content: thought = "" } = choices[0]?.delta ?? {};
    if (!began && (content || thought)) [began] = [performance.now(), drawPlace()];
    reply.content += content;
    reply.reasoning += thought;
    if (thought) following(() => (view.thought.append(thought), (view.reasoning.hidden = false)));
    if (choices[0]?.finish_reason === "length") cutShort = ", and the context is full";
    if (usage && began) {
      const speed = ((usage.completion_tokens - 1) * 1000) / Math.max(1, performance.now() - began);
      reply.note = `${usage.completion_tokens} tokens at ${speed.toFixed(1)} tok/s${cutShort}`;
    }
  }
}

/** Answers the last of `messages`, which become the chat. If no reply begins, the chat stays as it was. */
async function converse(messages, signal) {
  const [before, reply] = [chat.messages, { role: "assistant", content: "", reasoning: "", note: "" }];
  [chat.messages, chat.model, $("problem").textContent] = [messages, $("model").value, ""];
  drawMessages();
  const view = answer(reply, -1);
  following(() => $("messages").append(view.article));
  let [over, failed] = [false, false];
  paint(view.body, reply, () => over);
  try {
    await stream(messages, reply, view, signal);
  } catch (error) {
    reply.note = "stopped";
    if ((failed = !signal.aborted)) $("problem").textContent = error.message;
  }
  over = true;
  const refused = failed && !reply.content && !reply.reasoning;
  chat.messages = refused ? before : [...messages, reply];
  drawMessages();
  if (!refused) await chats.save(chat);
  history.replaceState(null, "", `#${chat.id}`);
  return !refused;
}

async function ask(messages) {
  if (running) return false;
  const stop = new AbortController();
  running = { stop, done: converse(messages, stop.signal) };
  drawComposer();
  $("text").focus();
  try {
    return await running.done;
  } finally {
    running = null;
    drawComposer();
    drawChats();
  }
}

async function send() {
  const [content, pictures, edited] = [$("text").value, attached, editing];
  if (running || !(content.trim() || pictures.length)) return;
  [$("text").value, attached, editing] = ["", [], null];
  if (await ask([...chat.messages.slice(0, edited ?? undefined), { role: "user", content, pictures }])) return;
  [$("text").value, attached, editing] = [content + $("text").value, [...pictures, ...attached], edited];
  drawComposer();
}

function attach(files) {
  for (const file of files) {
    const reader = new FileReader();
    reader.onload = () => (attached.push(reader.result), drawComposer());
    reader.readAsDataURL(file);
  }
}

$("composer").onsubmit = (event) => (event.preventDefault(), running ? running.stop.abort() : send());
$("text").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) (event.preventDefault(), send());
};
document.onkeydown = ({ key }) => {
  if (key !== "Escape") return;
  running?.stop.abort();
  if (editing !== null) [editing, attached, $("text").value] = [null, [], ""];
  drawComposer();
};
document.onpaste = ({ clipboardData }) => clipboardData.getData("text/plain") || attach(clipboardData.files);
$("attach").onclick = () => $("files").click();
$("files").onchange = ({ target }) => (attach(target.files), (target.value = ""));
$("new").onclick = () => open(null);
$("model").onchange = () => (localStorage.setItem("model", $("model").value), drawPlace());
window.onbeforeunload = (event) => void (running && event.preventDefault());
window.onunhandledrejection = ({ reason }) => ($("problem").textContent = reason.message);

const { data: models } = await call("/v1/models");
$("model").append(...models.map(({ id }) => new Option(id, id, false, id === localStorage.getItem("model"))));
if (!models.length) $("problem").textContent = "No model is stored yet. Get one with: deltaport run Qwen/Qwen3.5-0.8B";
await open(location.hash.slice(1));
