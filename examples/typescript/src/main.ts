/** A chat in the terminal: node dist/main.js [HOST:PORT [SESSION]] */

import { randomUUID } from "node:crypto";
import { credentials } from "@grpc/grpc-js";
import { AgentSpec } from "./gen/sojourn/v1/agent.js";
import { SessionServiceClient } from "./gen/sojourn/v1/service.js";
import { channelOptions, Session } from "./session.js";
import { Terminal } from "./terminal.js";

const [address = "127.0.0.1:50051", sessionId = randomUUID()] = process.argv.slice(2);
const terminal = new Terminal();

const askUser = {
  name: "ask_user",
  description: "Asks the user a question, and returns the answer.",
  parametersJson: JSON.stringify({
    type: "object",
    properties: { question: { type: "string" } },
    required: ["question"],
  }),
};

const client = new SessionServiceClient(address, credentials.createInsecure(), channelOptions);
const session = new Session(client, sessionId, AgentSpec.create({ clientTools: [askUser] }), {
  text(text, startsOver) {
    if (startsOver) terminal.note("the reply starts over");
    terminal.write(text);
  },
  event({ kind, turn }) {
    if (kind?.$case === "assistantMessage") terminal.endLine();
    if (kind?.$case === "turnFinished") {
      const failure = kind.value.result?.failure;
      terminal.note(failure ? `turn ${turn} failed: ${failure.message}` : `turn ${turn} ended`);
    }
  },
  async review({ kind, reason }, signal) {
    const call = kind?.$case === "review" ? kind.value.call : undefined;
    const subject = call ? `${call.name} ${call.argumentsJson}` : reason;
    return (await terminal.ask(`approve ${subject}? y/n`, signal)).trim().toLowerCase() === "y";
  },
  tools: new Map([
    [askUser.name, async (json, signal) => terminal.ask(JSON.parse(json).question, signal)],
  ]),
});

async function chat(): Promise<void> {
  let turn = 0;
  for await (const text of terminal.messages()) {
    // A steer redirects the active turn, and starts one if there is none.
    ({ turn } = await session.submit({ $case: "steer", value: { input: { text } } }));
  }
  if (turn) await session.result(turn);
  session.close();
}

terminal.note(`session ${sessionId}`);
try {
  await Promise.all([session.run(), chat()]);
} catch (error) {
  console.error((error as Error).message);
  process.exit(1);
}
client.close();
