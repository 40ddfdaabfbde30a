/** The terminal. A typed line answers the oldest open question, or else is a message. */

import { createInterface } from "node:readline";

export class Terminal {
  #questions: ((answer: string) => void)[] = [];
  #midLine = false;
  #inputEnded = false;

  /** Shows text, without the control characters by which a model could command the terminal. */
  write(text: string): void {
    process.stdout.write(text.replace(/[^\P{Cc}\n\t]/gu, ""));
    if (text) this.#midLine = !text.endsWith("\n");
  }

  endLine(): void {
    if (this.#midLine) this.write("\n");
  }

  note(text: string): void {
    this.endLine();
    this.write(`[${text}]\n`);
  }

  /** The answer is empty once the input has ended. */
  ask(question: string, signal: AbortSignal): Promise<string> {
    return new Promise((resolve, reject) => {
      signal.throwIfAborted();
      signal.addEventListener("abort", () => {
        this.#questions = this.#questions.filter((other) => other !== resolve);
        reject(signal.reason);
      });
      if (this.#inputEnded) resolve("");
      else this.#questions.push(resolve);
      this.note(question);
    });
  }

  async *messages(): AsyncGenerator<string> {
    for await (const line of createInterface({ input: process.stdin })) {
      const answer = this.#questions.shift();
      if (answer) answer(line);
      else if (line.trim()) yield line;
    }
    this.#inputEnded = true;
    for (const answer of this.#questions.splice(0)) answer("");
  }
}
