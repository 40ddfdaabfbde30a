// The agent under test, for the peers that run on Node. The driver writes it to agent.json.
import { readFileSync } from "node:fs";

export const { modelUrl, contextWindow, instructions, tools, pages } = JSON.parse(
  readFileSync("agent.json", "utf8"),
);

export const runTool = (name, { a, b, page }) => (name === "add" ? `${a + b}` : pages[page]);
