/** A Sojourn session that outlives its connections. docs/clients.md explains its rules. */

import { randomUUID } from "node:crypto";
import { EventEmitter, once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import { type ChannelOptions, type ServiceError, status } from "@grpc/grpc-js";
import type { AgentSpec } from "./gen/sojourn/v1/agent.js";
import { type Ack, Command, Decision } from "./gen/sojourn/v1/command.js";
import type { Failure } from "./gen/sojourn/v1/common.js";
import { Event } from "./gen/sojourn/v1/event.js";
import { Attach, type SessionServiceClient, type Update } from "./gen/sojourn/v1/service.js";
import type { ToolCall } from "./gen/sojourn/v1/tool.js";
import type { TurnResult } from "./gen/sojourn/v1/turn.js";
import type { Wait } from "./gen/sojourn/v1/wait.js";

/** Pings find a dead connection under a silent stream, and a server that is back is found soon. */
export const channelOptions: ChannelOptions = {
  "grpc.keepalive_time_ms": 20_000,
  "grpc.keepalive_timeout_ms": 10_000,
  "grpc.initial_reconnect_backoff_ms": 100,
  "grpc.max_reconnect_backoff_ms": 1_000,
};

/** Each `signal` aborts when an answer is no longer wanted. */
export interface Handlers {
  /** More of the reply. With `startsOver`, it replaces what this reply has shown so far. */
  text(text: string, startsOver: boolean): void;
  /** Every event of the journal, from the first: once, whole and in order. */
  event(event: Event): void;
  /** Says whether to approve. */
  review(wait: Wait, signal: AbortSignal): Promise<boolean>;
  /** The client tools that this process runs. The model is shown what they return or throw. */
  tools: Map<string, (argumentsJson: string, signal: AbortSignal) => Promise<string>>;
}

/** A command that the server refused. Nothing changed. */
export class Refusal extends Error {
  constructor(readonly failure: Failure) {
    super(`${failure.reason}: ${failure.message}`);
  }
}

type CommandKind = NonNullable<Parameters<typeof Command.create>[0]>["kind"];

const PASSING = [status.UNAVAILABLE, status.CANCELLED];
const TOO_LATE = ["ALREADY_CLAIMED", "WAIT_NOT_PENDING"];

export class Session {
  #stream?: ReturnType<SessionServiceClient["converse"]>;
  #cursor = 0;
  #replayEnd = 0; // 0 until the first attach
  #openAtAttach = new Set<string>();
  #preview = "";
  #unacked?: Command;
  #line: Promise<unknown> = Promise.resolve();
  readonly #answering = new Map<string, AbortController>();
  readonly #results = new Map<number, TurnResult>();
  readonly #arrivals = new EventEmitter();
  readonly #life = new AbortController();

  /** `agent` creates the session, if there is none with this id. */
  constructor(
    private readonly client: SessionServiceClient,
    readonly id: string,
    private readonly agent: AgentSpec,
    private readonly handlers: Handlers,
  ) {}

  /** Follows the session until `close`. Once it has attached, it waits out any outage. */
  async run(): Promise<void> {
    const { signal } = this.#life;
    while (!signal.aborted) {
      try {
        await this.#follow();
      } catch (error) {
        if (!this.#replayEnd || !PASSING.includes((error as ServiceError).code)) this.#end(error);
      }
      if (!signal.aborted) await sleep(jitter());
    }
    if (signal.reason?.name !== "AbortError") throw signal.reason;
  }

  /** Hangs up. A turn that is running goes on. */
  close(): void {
    this.#end();
  }

  /** Resolves once the command is on disk. Commands go one at a time, so retries keep order. */
  submit(kind: CommandKind): Promise<Ack> {
    const command = Command.create({ id: randomUUID(), kind });
    const ack = this.#line.then(() => this.#deliver(command));
    this.#line = ack.catch(() => {});
    return ack;
  }

  /** Waits for a turn to end. */
  async result(turn: number): Promise<TurnResult> {
    return this.#results.get(turn) ?? this.#next<TurnResult>(`turn ${turn}`);
  }

  async #deliver(command: Command): Promise<Ack> {
    for (;;) {
      this.#unacked = command;
      this.#stream?.write({ kind: { $case: "command", value: command } });
      const ack = await this.#next<Ack>(command.id);
      if (!ack.failure) return ack;
      const { code, retryDelay } = ack.failure;
      if (code !== status.UNAVAILABLE && !retryDelay) throw new Refusal(ack.failure);
      const asked = retryDelay ? retryDelay.seconds * 1e3 + retryDelay.nanos / 1e6 : 0;
      await sleep(asked + jitter(), undefined, { signal: this.#life.signal });
    }
  }

  async #next<T>(name: string): Promise<T> {
    const { signal } = this.#life;
    const [value] = await once(this.#arrivals, name, { signal }).catch(() => {
      throw signal.reason;
    });
    return value;
  }

  async #follow(): Promise<void> {
    const stream = (this.#stream = this.client.converse());
    try {
      const agent = this.#replayEnd ? undefined : this.agent;
      const attach = Attach.create({ sessionId: this.id, agent, afterSeq: this.#cursor });
      stream.write({ kind: { $case: "attach", value: attach } });
      if (this.#unacked) stream.write({ kind: { $case: "command", value: this.#unacked } });
      for await (const response of stream) {
        for (const update of response.updates) await this.#take(update);
      }
    } finally {
      this.#stream = undefined;
      stream.on("error", () => {}).cancel();
    }
  }

  async #take({ kind }: Update): Promise<void> {
    switch (kind?.$case) {
      case "attached":
        this.#replayEnd = kind.value.lastSeq;
        this.#openAtAttach = new Set(kind.value.waits.map((wait) => wait.id));
        break;
      case "ack":
        this.#unacked = undefined;
        this.#arrivals.emit(kind.value.commandId, kind.value);
        break;
      case "delta":
        if (kind.value.restart) this.#replacePreview(kind.value.text);
        else this.#extendPreview(kind.value.text);
        break;
      case "event":
        this.#apply(await this.#whole(kind.value));
        this.#cursor = kind.value.seq;
    }
  }

  #apply(event: Event): void {
    const { kind } = event;
    switch (kind?.$case) {
      case "assistantMessage":
        this.#replacePreview(kind.value.text); // a replayed reply comes with no deltas
        this.#preview = "";
        break;
      case "waitStarted":
        if (event.seq > this.#replayEnd || this.#openAtAttach.has(kind.value.wait!.id)) {
          this.#takeUp(kind.value.wait!);
        }
        break;
      case "waitEnded":
        this.#answering.get(kind.value.waitId)?.abort();
        this.#answering.delete(kind.value.waitId);
        break;
      case "sessionFaulted":
        if (!kind.value.dropped) break;
        // Every open wait ends here, with no event of its own.
        for (const wanted of this.#answering.values()) wanted.abort();
        this.#answering.clear();
        break;
      case "turnFinished":
        this.#preview = "";
        this.#results.set(event.turn, kind.value.result!);
        this.#arrivals.emit(`turn ${event.turn}`, kind.value.result);
    }
    this.handlers.event(event);
  }

  #extendPreview(text: string, startsOver = false): void {
    this.#preview = startsOver ? text : this.#preview + text;
    if (text || startsOver) this.handlers.text(text, startsOver);
  }

  /** After a reconnection the new text often begins with the old, which is not shown twice. */
  #replacePreview(text: string): void {
    if (text.startsWith(this.#preview)) this.#extendPreview(text.slice(this.#preview.length));
    else this.#extendPreview(text, true);
  }

  /** An event over 1 MiB arrives cut, and nobody should run or approve a call that was cut. */
  async #whole(event: Event): Promise<Event> {
    if (!event.wholeBlobId) return event;
    const pieces = this.client.readBlob({ sessionId: this.id, blobId: event.wholeBlobId });
    return Event.decode(Buffer.concat(await pieces.map((piece) => piece.data).toArray()));
  }

  #takeUp(wait: Wait): void {
    const wanted = new AbortController();
    this.#answering.set(wait.id, wanted);
    this.#answer(wait, wanted.signal).catch((error) => {
      const tooLate = error instanceof Refusal && TOO_LATE.includes(error.failure.reason);
      if (!tooLate && !wanted.signal.aborted) this.#end(error);
    });
  }

  /** Other kinds of wait are left alone. An outage, for one, ends by itself. */
  async #answer(wait: Wait, signal: AbortSignal): Promise<void> {
    if (wait.kind?.$case === "clientTool") {
      await this.#runTool(wait.id, wait.kind.value.call!, signal);
    } else if (wait.kind?.$case === "review") {
      const approved = await this.handlers.review(wait, signal);
      const decision = approved ? Decision.DECISION_APPROVE : Decision.DECISION_DENY;
      await this.submit({ $case: "review", value: { waitId: wait.id, decision } });
    }
  }

  async #runTool(waitId: string, call: ToolCall, signal: AbortSignal): Promise<void> {
    const tool = this.handlers.tools.get(call.name);
    if (!tool) return; // another client may have it
    // The server grants one claim, so a call runs once however many clients see it.
    await this.submit({ $case: "claimTool", value: { waitId } });
    const outcome = await tool(call.argumentsJson, signal).then(
      (content) => ({ content }),
      (error) => ({ content: String(error), isError: true }),
    );
    await this.submit({ $case: "toolResult", value: { waitId, ...outcome } });
  }

  #end(error?: unknown): void {
    this.#life.abort(error);
    this.#stream?.cancel();
    for (const wanted of this.#answering.values()) wanted.abort();
  }
}

/** Milliseconds between attempts. Chance keeps a crowd of clients from coming back as one. */
function jitter(): number {
  return 100 + Math.random() * 400;
}
