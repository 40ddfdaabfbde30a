// The AI SDK's chat engine, connected to Sojourn. With React, give the same options to `useChat`.
import {
  AbstractChat,
  DefaultChatTransport,
  lastAssistantMessageIsCompleteWithApprovalResponses,
  lastAssistantMessageIsCompleteWithToolCalls,
} from "ai";

const PASSING = /^(REPLY_RESTARTED|SHUTTING_DOWN|SESSION_MOVING|NODE_UNREACHABLE|TOKEN_EXPIRED)/;
const LONGEST_DELAY_MS = 10_000;

const hasAnswered = (present) =>
  lastAssistantMessageIsCompleteWithToolCalls(present) ||
  lastAssistantMessageIsCompleteWithApprovalResponses(present);

/** The server has the history, so it needs only what came after its last reply, or else that reply. */
function news(messages) {
  const lastReply = messages.findLastIndex(({ role }) => role === "assistant");
  return messages.slice(Math.min(lastReply + 1, messages.length - 1));
}

export class Chat extends AbstractChat {
  #call;
  /** The latest report of each running call, by the call's id. */
  progress = new Map();

  /** `token` gives a fresh token, `tools` are functions by name, and `draw` shows each change. */
  static async open({ api, id, token, tools, draw }) {
    const headers = async () => ({ Authorization: `Bearer ${await token()}` });
    const call = async (path, body) => {
      const response = await fetch(`${api}/${encodeURIComponent(id)}/${path}`, {
        headers: { ...(await headers()), "Content-Type": "application/json" },
        ...(body && { method: "POST", body: JSON.stringify(body) }),
      });
      if (!response.ok) throw new Error(await response.text());
      return response;
    };
    const { messages, before } = await (await call("messages")).json();
    let delay = 0;
    const chat = new Chat({
      id,
      state: drawnState(messages, () => draw(chat)),
      transport: new DefaultChatTransport({
        api,
        headers,
        prepareSendMessagesRequest: ({ id, messages, trigger, messageId, body }) => {
          const requestId = crypto.randomUUID();
          return { body: { ...body, id, trigger, messageId, requestId, messages: news(messages) } };
        },
      }),
      sendAutomaticallyWhen: hasAnswered,
      async onToolCall({ toolCall: { toolName: tool, toolCallId, input } }) {
        if (!Object.hasOwn(tools, tool)) return;
        try {
          void chat.addToolOutput({ tool, toolCallId, output: await tools[tool](input) });
        } catch (error) {
          void chat.addToolOutput({ tool, toolCallId, state: "output-error", errorText: `${error}` });
        }
      },
      onData({ type, data }) {
        if (type !== "data-progress") return;
        chat.progress.set(data.toolCallId, data);
        draw(chat);
      },
      onError(error) {
        chat.isReconnecting = error instanceof TypeError || PASSING.test(error.message);
        if (!chat.isReconnecting) return;
        setTimeout(() => chat.status === "error" && chat.reconnect(), delay);
        delay = Math.min(2 * delay + 250, LONGEST_DELAY_MS);
      },
      onFinish({ isError }) {
        if (!isError) delay = 0;
      },
    });
    chat.#call = call;
    chat.before = before;
    return chat;
  }

  async loadOlder() {
    const asked = this.before;
    const { messages, before } = await (await this.#call(`messages?before=${asked}`)).json();
    // A second click may have loaded the same page meanwhile.
    if (this.before !== asked) return;
    this.before = before;
    this.messages = [...messages, ...this.messages];
  }

  /** A message or an answer may not have arrived, and to post it again is harmless. */
  reconnect() {
    const isUnsure = this.lastMessage?.role === "user" || hasAnswered(this);
    return isUnsure ? this.sendMessage() : this.resumeStream();
  }

  /** `stop` only hangs up, and the turn would go on. */
  cancel() {
    return this.#call("stop", {});
  }

  steer(text) {
    return this.#call("steer", { id: this.generateId(), text });
  }
}

function drawnState(messages, draw) {
  const state = {
    status: "ready",
    messages,
    snapshot: (value) => structuredClone(value),
    pushMessage(message) {
      this.replaceMessage(this.messages.length, message);
    },
    replaceMessage(index, message) {
      this.messages = this.messages.toSpliced(index, 1, structuredClone(message));
    },
  };
  return new Proxy(state, {
    set(target, name, value) {
      target[name] = value;
      queueMicrotask(draw);
      return true;
    },
  });
}
