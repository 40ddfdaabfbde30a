// Draws the chat. Every text is set as text, so nothing that a model writes can become markup.
import { getToolName, isToolUIPart } from "ai";
import { Chat } from "./chat.js";

const WAITING = {
  model: "The model is busy. Your message is safe, and will be answered.",
  staff: "Waiting for a member of staff.",
  "earlier-turn": "Waiting for an earlier reply to end.",
  "earlier-answer": "An earlier reply is waiting for you. Reload the page to answer it.",
  resume: "This chat is paused.",
};
const [log, notice, form, box, files, send, stop] = "log notice form box files send stop"
  .split(" ")
  .map((id) => document.getElementById(id));
const post = async (path) => (await fetch(path, { method: "POST" })).json();
const isBusy = (chat) => ["submitted", "streaming"].includes(chat.status);
const report = (error) => (notice.textContent = error.message);
let editing;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

const button = (label, onclick) => element("button", { type: "button", onclick }, label);

function question(chat, { toolCallId, input, state, output }) {
  const answer = (output) => chat.addToolOutput({ tool: "ask_user", toolCallId, output });
  const onkeydown = ({ key, target }) => key === "Enter" && target.value && answer(target.value);
  const ways = () => [
    ...input.choices.map((choice) => button(choice, () => answer(choice))),
    element("input", { placeholder: "Another answer", ariaLabel: "Another answer", onkeydown }),
  ];
  // A message that is sent in place of an answer ends the question.
  const { parts } = chat.messages.findLast(({ role }) => role === "assistant");
  const isOpen = state === "input-available" && parts.some((each) => each.toolCallId === toolCallId);
  const below = isOpen ? ways() : [output ?? "Not answered"];
  return element("div", { className: "question" }, element("p", {}, input.question), ...below);
}

function part(chat, each) {
  const line = (className, text) => element("p", { className }, text);
  if (each.type === "text" || each.type === "reasoning") return line(each.type, each.text);
  if (each.type === "data-steer") return line("steer", each.data.text);
  if (each.type === "file") return line("note", each.filename);
  if (each.type === "tool-ask_user") return question(chat, each);
  if (!isToolUIPart(each)) return null;
  const running = chat.progress.get(each.toolCallId)?.message ?? "running";
  const state = each.errorText ?? (each.state === "output-available" ? "done" : running);
  return line("note", `${getToolName(each)}: ${state}`);
}

function message(chat, { id, role, parts, metadata }) {
  const edit = () => {
    editing = { messageId: id, files: parts.filter((each) => each.type === "file") };
    box.value = parts.find((each) => each.type === "text")?.text ?? "";
    box.focus();
  };
  const ending = metadata?.failure?.message ?? (metadata?.status === "cancelled" && "Stopped.");
  const action =
    role === "user" ? button("Edit", edit) : button("Again", () => chat.regenerate({ messageId: id }));
  return element(
    "article",
    { className: role },
    ...parts.map((each) => part(chat, each)),
    ending && element("p", { className: "note" }, ending),
    metadata?.truncated && element("p", { className: "note" }, "The reply was cut short."),
    !isBusy(chat) && element("footer", {}, action),
  );
}

function draw(chat) {
  const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  const loadOlder = () => chat.loadOlder().catch(report);
  const older = chat.before && !isBusy(chat) && button("Older messages", loadOlder);
  log.replaceChildren(older || "", ...chat.messages.map((each) => message(chat, each)));
  if (follows) log.scrollTop = log.scrollHeight;
  const { waitingFor, failure } = chat.lastMessage?.metadata ?? {};
  const problem = chat.isReconnecting ? "Reconnecting…" : !failure && chat.error?.message;
  notice.textContent = (chat.error ? problem : isBusy(chat) && WAITING[waitingFor]) || "";
  send.textContent = isBusy(chat) ? "Steer" : "Send";
  stop.hidden = !isBusy(chat);
}

async function main() {
  const { api } = await post("/sign-in");
  if (!location.hash) history.replaceState(null, "", `#${crypto.randomUUID()}`);
  const chat = await Chat.open({
    api,
    id: location.hash.slice(1),
    token: async () => (await post("/sign-in")).token,
    tools: { local_time: () => new Date().toLocaleTimeString() },
    draw,
  });
  stop.onclick = () => chat.cancel().catch(report);
  form.onsubmit = async (event) => {
    event.preventDefault();
    const text = box.value;
    if (isBusy(chat)) return chat.steer(text).then(() => (box.value = ""), report);
    const chosen = new DataTransfer();
    for (const file of files.files) chosen.items.add(file);
    void chat.sendMessage({ text, files: chosen.files, ...editing }, { body: { edit: !!editing } });
    editing = undefined;
    form.reset();
  };
  draw(chat);
  send.disabled = false;
  await chat.resumeStream();
}

main().catch(report);
