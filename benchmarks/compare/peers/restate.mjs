// The least agent loop on Restate. A session is a virtual object whose state is its history, and
// each model call and tool call is a journalled step.
import http2 from "node:http2";
import * as restate from "@restatedev/restate-sdk";
import { instructions, modelUrl, runTool, tools } from "./agent.mjs";

const system = instructions ? [{ role: "system", content: instructions }] : [];
const offered = tools.map((tool) => ({ type: "function", function: tool }));

async function askModel(history) {
  const request = { model: "fake", stream: true, messages: [...system, ...history], tools: offered };
  const response = await fetch(`${modelUrl}/chat/completions`, {
    method: "POST",
    body: JSON.stringify(request),
  });
  if (!response.ok) throw new restate.TerminalError(await response.text());
  const reply = { role: "assistant", content: "" };
  for (const line of (await response.text()).split("\n")) {
    if (!line.startsWith("data: {")) continue;
    const delta = JSON.parse(line.slice("data: ".length)).choices[0]?.delta ?? {};
    reply.content += delta.content ?? "";
    if (delta.tool_calls) (reply.tool_calls ??= []).push(...delta.tool_calls);
  }
  return reply;
}

async function turn(context, text) {
  const history = (await context.get("history")) ?? [];
  history.push({ role: "user", content: text });
  for (;;) {
    const reply = await context.run("model", () => askModel(history));
    history.push(reply);
    if (!reply.tool_calls) {
      context.set("history", history);
      return reply.content;
    }
    for (const { id, function: call } of reply.tool_calls) {
      const content = await context.run("tool", () => runTool(call.name, JSON.parse(call.arguments)));
      history.push({ role: "tool", tool_call_id: id, content });
    }
  }
}

const services = [restate.object({ name: "Session", handlers: { turn } })];
http2
  .createServer(restate.createEndpointHandler({ services }))
  .listen(Number(process.argv[2]), "127.0.0.1", () => console.log("ready"));
