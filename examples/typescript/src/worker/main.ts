/** A worker with one tool: node dist/worker/main.js [HOST:PORT] */

import { existsSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { credentials } from "@grpc/grpc-js";
import { SessionServiceClient } from "../gen/sojourn/v1/service.js";
import { channelOptions } from "../session.js";
import { type Tool, Worker } from "./worker.js";

/** It stands for slow work. An order counts as packed once a file such as 7.packed exists. */
const pack: Tool = {
  name: "pack",
  description: "Has an order packed, and waits until it is.",
  parameters: { type: "object", properties: { order: { type: "integer" } }, required: ["order"] },
  async run({ call, context }, signal, progress) {
    const { order } = JSON.parse(call!.argumentsJson);
    const { sessionId, idempotencyKey } = context!;
    console.error(`packing order ${order} for session ${sessionId}, key ${idempotencyKey}`);
    signal.onabort = () => console.error(`gave up on order ${order}`);
    progress("Waiting for the packer");
    while (!existsSync(`${order}.packed`)) await sleep(100, undefined, { signal });
    console.error(`packed order ${order}`);
    return `Order ${order} is packed.`;
  },
};

const [address = "127.0.0.1:50051"] = process.argv.slice(2);
const client = new SessionServiceClient(address, credentials.createInsecure(), channelOptions);
const worker = new Worker(client, "warehouse", [pack], 4);

function drain(): void {
  process.off("SIGTERM", drain).off("SIGINT", drain); // A second signal then ends the process.
  worker.drain();
}
process.on("SIGTERM", drain).on("SIGINT", drain);

try {
  await worker.serve();
} catch (error) {
  console.error((error as Error).message);
  process.exit(1);
}
client.close();
