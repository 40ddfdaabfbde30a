// Stands for a page. Each line of input is the body of an async function, and gets a line of JSON.
import { createInterface } from "node:readline";
import { HttpAgent } from "@ag-ui/client";
import { createFileRegistry, fromBinary } from "@bufbuild/protobuf";
import { FileDescriptorSetSchema } from "@bufbuild/protobuf/wkt";
import { ConnectError, createClient } from "@connectrpc/connect";
import { createConnectTransport } from "@connectrpc/connect-web";

const changed = new EventTarget();
const notify = () => changed.dispatchEvent(new Event("change"));

async function until(condition) {
  while (!condition()) {
    await new Promise((wake) => changed.addEventListener("change", wake, { once: true }));
  }
}

async function useChat(version, api, id, headers, options = {}) {
  const ai = await import(`ai${version}`);
  const state = {
    status: "ready",
    messages: options.messages ?? [],
    snapshot: structuredClone,
    pushMessage(message) {
      this.replaceMessage(this.messages.length, message);
    },
    replaceMessage(index, message) {
      this.messages[index] = structuredClone(message);
      notify();
    },
  };
  const chat = new (class extends ai.AbstractChat {})({
    id,
    state,
    transport: new ai.DefaultChatTransport({ api, headers, body: options.body }),
    onToolCall: ({ toolCall }) => void chat.ran.push(toolCall),
    onData(part) {
      chat.data.push(part);
      notify();
    },
    onFinish({ finishReason }) {
      chat.finishes.push(finishReason ?? null);
      notify();
    },
    sendAutomaticallyWhen: (present) =>
      ai.lastAssistantMessageIsCompleteWithToolCalls(present) ||
      ai.lastAssistantMessageIsCompleteWithApprovalResponses(present),
  });
  const validated = () => ai.validateUIMessages({ messages: chat.messages });
  return Object.assign(chat, { ran: [], data: [], finishes: [], validated });
}

function agUi(url, threadId, headers) {
  const agent = new HttpAgent({ url, threadId, headers });
  agent.subscribe({
    onEvent({ event }) {
      agent.events.push(event);
      notify();
    },
    onMessagesChanged: () => void notify(),
  });
  agent.run_ = async (parameters) => {
    agent.events = [];
    await agent.runAgent(parameters).catch((error) => agent.events.push({ threw: `${error}` }));
    return agent.events.at(-1);
  };
  return agent;
}

function connect(baseUrl, schema, useBinaryFormat) {
  const files = createFileRegistry(fromBinary(FileDescriptorSetSchema, Buffer.from(schema, "hex")));
  const service = files.getService("sojourn.v1.SessionService");
  return createClient(service, createConnectTransport({ baseUrl, useBinaryFormat }));
}

Object.assign(globalThis, { until, notify, useChat, agUi, connect, ConnectError });
const warnings = [];
console.warn = (...words) => warnings.push(words.join(" "));
console.error = () => {};
const AsyncFunction = until.constructor;
const plain = (_, value) => (typeof value === "bigint" ? Number(value) : value);
for await (const line of createInterface({ input: process.stdin })) {
  const answer = await new AsyncFunction(JSON.parse(line))().then(
    (value) => ({ value }),
    (error) => ({ error: error.stack }),
  );
  console.log(JSON.stringify({ ...answer, warnings: warnings.splice(0) }, plain));
}
process.exit();
