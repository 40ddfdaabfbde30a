// Work that goes on through a server's restart, and rests while nobody looks at the tab.

const FIRST_PAUSE_MS = 250;
const LONGEST_PAUSE_MS = 3000;

export function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

export function pauseAfter(refusal, failures) {
  const backoff = Math.min(FIRST_PAUSE_MS * 2 ** failures, LONGEST_PAUSE_MS);
  return sleep(Math.max(refusal.retrySeconds * 1000, backoff * (0.5 + Math.random() / 2)));
}

export function untilVisible(signal) {
  return new Promise((resolve) => {
    if (!document.hidden) resolve();
    else document.addEventListener("visibilitychange", resolve, { once: true, signal });
  });
}

/**
 * Keeps `watch(signal)` running until `signal` aborts, or a refusal is final.
 * A hidden tab hangs up, because browsers allow only six connections to one origin.
 */
export async function keepWatching(watch, onError, signal) {
  let failures = 0;
  while (true) {
    await untilVisible(signal);
    if (signal.aborted) return;
    const attempt = new AbortController();
    const hangUp = () => attempt.abort();
    signal.addEventListener("abort", hangUp, { signal: attempt.signal });
    document.addEventListener("visibilitychange", hangUp, { signal: attempt.signal });
    const began = Date.now();
    try {
      await watch(attempt.signal);
      await sleep(FIRST_PAUSE_MS);
    } catch (error) {
      if (attempt.signal.aborted) continue;
      onError(error);
      if (!error.isPassing) return;
      failures = Date.now() - began > LONGEST_PAUSE_MS ? 0 : failures + 1;
      await pauseAfter(error, failures);
    } finally {
      hangUp();
    }
  }
}
