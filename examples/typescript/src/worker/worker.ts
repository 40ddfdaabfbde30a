/** Runs calls for any session. docs/workers.md explains its rules. */

import { setTimeout as sleep } from "node:timers/promises";
import { type ServiceError, status } from "@grpc/grpc-js";
import type { Duration } from "../gen/google/protobuf/duration.js";
import type { SessionServiceClient } from "../gen/sojourn/v1/service.js";
import { type WorkerCall, WorkRequest, type WorkResponse } from "../gen/sojourn/v1/worker.js";

export interface Tool {
  name: string;
  description: string;
  /** A JSON Schema. The server checks the arguments against it. */
  parameters: object;
  /** The model is shown what it returns or throws. `signal` aborts when nobody wants that. */
  run(call: WorkerCall, signal: AbortSignal, progress: (message: string) => void): Promise<string>;
}

type Frame = NonNullable<Parameters<typeof WorkRequest.create>[0]>["kind"];

const WELCOME_TIMEOUT_MS = 30_000;
/** A frame above the server's limit would end every stream that it is sent on. */
const MAX_RESULT_BYTES = 16 << 20;
const REFUSALS = [
  status.INVALID_ARGUMENT,
  status.NOT_FOUND,
  status.PERMISSION_DENIED,
  status.UNAUTHENTICATED,
  status.UNIMPLEMENTED,
];

export class Worker {
  #stream?: ReturnType<SessionServiceClient["work"]>; // set once the stream has been welcomed
  #resumeKey = "";
  #draining = false;
  #toldOfAbsence = false;
  /** By ticket, from a call's start until it is settled. */
  readonly #calls = new Map<string, { abort: AbortController; result?: Frame }>();

  constructor(
    private readonly client: SessionServiceClient,
    private readonly name: string,
    private readonly tools: Tool[],
    private readonly slots: number,
  ) {}

  /** Outlasts any absence of the server, and returns once it has drained. */
  async serve(): Promise<void> {
    while (!this.#draining || this.#calls.size) {
      try {
        await this.#converse();
        if (this.#draining) return;
      } catch (error) {
        if (REFUSALS.includes((error as ServiceError).code)) throw error;
        if (!this.#toldOfAbsence) console.error(`no server, so this waits: ${error}`);
        this.#toldOfAbsence = true;
      }
      await sleep(100 + 400 * Math.random());
    }
  }

  /** Takes no more calls, so that `serve` returns once every result is stored. */
  drain(): void {
    this.#draining = true;
    this.#send({ $case: "drain", value: {} });
    console.error("letting the running calls finish");
  }

  async #converse(): Promise<void> {
    const stream = this.client.work();
    stream.on("error", () => {}); // The loop below throws it, unless that has ended already.
    let [renewed, lease] = [now(), 0];
    let silence = setTimeout(() => stream.cancel(), WELCOME_TIMEOUT_MS);
    let beats: NodeJS.Timeout | undefined;
    stream.write(WorkRequest.create({ kind: this.#offer() }));
    try {
      for await (const { kind } of stream as AsyncIterable<WorkResponse>) {
        switch (kind?.$case) {
          case "welcome": {
            lease = milliseconds(kind.value.lease);
            const beat = () => this.#send({ $case: "heartbeat", value: { time: now() } });
            beats = setInterval(beat, milliseconds(kind.value.heartbeatInterval));
            // Half a lease is then left, in which to connect again and keep the calls.
            clearTimeout(silence);
            silence = setTimeout(() => stream.cancel(), lease / 2);
            [this.#stream, this.#resumeKey] = [stream, kind.value.resumeKey];
            this.#catchUp(kind.value.workerId);
            break;
          }
          case "heartbeat":
            renewed = kind.value.time;
            silence.refresh();
            break;
          case "call":
            // If this process was frozen or cut off, the call may be another's by now.
            if (now() >= renewed + lease) throw new Error("the lease may have run out");
            if (!this.#calls.has(kind.value.ticket)) void this.#run(kind.value);
            break;
          case "cancel":
            this.#calls.get(kind.value)?.abort.abort();
            break;
          case "settled":
            this.#calls.delete(kind.value);
        }
      }
    } finally {
      this.#stream = undefined;
      clearTimeout(silence);
      clearInterval(beats);
      stream.cancel();
    }
  }

  #offer(): Frame {
    const tools = this.tools.map(({ name, description, parameters }) => {
      return { name, description, parametersJson: JSON.stringify(parameters) };
    });
    const [resumeKey, tickets] = [this.#resumeKey, [...this.#calls.keys()]];
    const offer = { name: this.name, slots: this.slots, tools, resumeKey, tickets };
    return { $case: "offer", value: offer };
  }

  #catchUp(workerId: string): void {
    console.error(`serving ${this.name} as the worker ${workerId}`);
    this.#toldOfAbsence = false;
    for (const { result } of this.#calls.values()) if (result) this.#send(result);
    if (this.#draining) this.#send({ $case: "drain", value: {} });
  }

  /** It needs no limit of its own, since the server gives no more calls than there are slots. */
  async #run(call: WorkerCall): Promise<void> {
    const { ticket } = call;
    // A server that has restarted needs the secrets back, to hide them in the result.
    const secrets = call.context?.secrets;
    const held = { abort: new AbortController(), result: undefined as Frame };
    this.#calls.set(ticket, held);
    const progress = (message: string) =>
      this.#send({ $case: "progress", value: { ticket, progress: { message } } });
    try {
      const tool = this.tools.find(({ name }) => name === call.call?.name)!;
      const content = await tool.run(call, held.abort.signal, progress);
      if (Buffer.byteLength(content) > MAX_RESULT_BYTES) {
        throw new Error("the tool ran, but its result is over 16 MiB");
      }
      held.result = { $case: "result", value: { ticket, secrets, content } };
    } catch (error) {
      const value = { ticket, secrets, content: String(error), isError: true };
      held.result = { $case: "result", value };
    }
    this.#send(held.result);
  }

  /** With no stream this does nothing, and the next welcome sends what still matters. */
  #send(kind: Frame): void {
    this.#stream?.write(WorkRequest.create({ kind }));
  }
}

function now(): number {
  return Math.floor(performance.now());
}

function milliseconds(duration?: Duration): number {
  return duration ? duration.seconds * 1000 + duration.nanos / 1e6 : 0;
}
