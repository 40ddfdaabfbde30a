// pi-durable's harness on SQLite, in process. It speaks the JSON lines of `serve` in host.py.
import { createInterface } from "node:readline";
import { BACKGROUND_CONTEXT as context } from "@earendil-works/chord/context";
import { createModels, createProvider } from "@earendil-works/pi-ai";
import { openAICompletionsApi } from "@earendil-works/pi-ai/api/openai-completions.lazy";
import * as pi from "@earendil-works/pi-durable";
import { openNodeSqliteStorage } from "@earendil-works/pi-durable/storage/sqlite/node";
import { contextWindow, instructions, modelUrl, runTool, tools } from "./agent.mjs";

const models = createModels();
models.setProvider(
  createProvider({
    id: "bench",
    name: "bench",
    baseUrl: modelUrl,
    auth: { apiKey: { name: "bench", resolve: async () => ({ auth: { apiKey: "unused" } }) } },
    api: openAICompletionsApi(),
    models: [
      {
        id: "fake",
        name: "fake",
        api: "openai-completions",
        provider: "bench",
        baseUrl: modelUrl,
        reasoning: false,
        input: ["text"],
        cost: { input: 0, output: 0, cacheRead: 0, cacheWrite: 0 },
        contextWindow,
        maxTokens: 1000,
      },
    ],
  }),
);

const registry = pi.createRegistry();
registry.install(
  pi.defineExtension({
    name: "bench",
    sections: instructions ? [pi.section("bench", () => instructions, { tag: false })] : [],
    tools: tools.map((tool) =>
      pi.defineTool({
        ...tool,
        execute: async (given) => ({ output: [{ type: "text", text: runTool(tool.name, given) }] }),
      }),
    ),
  }),
);

const storage = await openNodeSqliteStorage(process.argv[2]);
const harness = await pi.Harness.open(storage, { models, registry }, context);
const conversations = new Map();
const say = (answer) => console.log(JSON.stringify(answer));
const textOf = (message) => (message?.content ?? []).map((part) => part.text ?? "").join("");

async function conversationOf(session) {
  if (!conversations.has(session)) {
    const agent = { model: { provider: "bench", modelId: "fake" } };
    const options = { ownership: { kind: "ownerless" }, agent };
    conversations.set(session, await harness.createConversation(options, context));
  }
  return conversations.get(session);
}

async function turn({ session, text, watched }) {
  const conversation = await conversationOf(session);
  const watch = watched ? await conversation.watch(context) : undefined;
  let begun = false;
  watch?.start(async ({ value }) => {
    if (begun || !textOf(value.docs["pi.live"]?.generation?.message)) return;
    begun = true;
    say({ session, first: true });
  });
  const submission = await conversation.submit({ type: "input", content: text }, context);
  const settled = await submission.wait(context);
  if (settled.status !== "done") throw Error(JSON.stringify(settled));
  const answer = await conversation.commit((tx) => tx.entry(pi.AssistantEntry, settled.answer), context);
  await watch?.stop();
  return textOf(answer.model[0]);
}

say({ ready: true });
for await (const line of createInterface({ input: process.stdin })) {
  const request = JSON.parse(line);
  turn(request).then(
    (text) => say({ session: request.session, text }),
    (error) => say({ session: request.session, error: String(error) }),
  );
}
