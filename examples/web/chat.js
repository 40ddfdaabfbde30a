// The AI SDK's chat engine, connected to Sojourn. With React, give the same options to `useChat`.
import {
  AbstractChat,
  DefaultChatTransport,
  lastAssistantMessageIsCompleteWithApprovalResponses,
  lastAssistantMessageIsCompleteWithToolCalls,
} from "ai";

const PASSING = /^(REPLY_RESTARTED|SHUTTING_DOWN|SESSION_MOVING|NODE_UNREACHABLE|TOKEN_EXPIRED)/;
const LONGEST_DELAY_MS = 10_000;

const isReply = ({ role }) => role === "assistant";

/** The server has the history, so it needs only its last reply and what came after that. */
const news = (messages) => messages.slice(Math.max(0, messages.findLastIndex(isReply)));

/** The SDK's checks look only at the last message, and messages may be queued behind the reply. */
function hasAnswered({ messages }) {
  const present = { messages: messages.filter(isReply) };
  return (
    lastAssistantMessageIsCompleteWithToolCalls(present) ||
    lastAssistantMessageIsCompleteWithApprovalResponses(present)
  );
}

/** Posting a queued message again gives its reply, once the reply before it needs no answer. */
const isQueued = ({ messages }) =>
  messages.at(-1)?.role === "user" && messages.findLast(isReply)?.metadata?.status !== "waiting";

class Transport extends DefaultChatTransport {
  /** Settles once the server has the last post, which a stop or a steer must not overtake. */
  arrival;

  sendMessages(options) {
    const stream = super.sendMessages(options);
    this.arrival = stream.catch(() => {});
    return stream;
  }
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
      transport: new Transport({
        api,
        headers,
        prepareSendMessagesRequest: ({ id, messages, trigger, messageId, body }) => {
          const requestId = crypto.randomUUID();
          return { body: { ...body, id, trigger, messageId, requestId, messages: news(messages) } };
        },
      }),
      sendAutomaticallyWhen: (present) => hasAnswered(present) || isQueued(present),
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
        if (error.message.startsWith("TOO_LARGE") && chat.lastMessage.role === "user") {
          // It would be posted again with each later message, and get those refused too.
          chat.messages = chat.messages.slice(0, -1);
        }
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
  async cancel() {
    await this.transport.arrival;
    return this.#call("stop", {});
  }

  async steer(text) {
    await this.transport.arrival;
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
