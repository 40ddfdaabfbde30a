// Ties calls to the life of a component.

import { useLayoutEffect, useRef, useState } from "../html.js";
import { pauseAfter, sleep, untilVisible } from "./patience.js";

const SHORTEST_GAP_MS = 250;

/**
 * Gives `{value, error}` of `load(signal)`, which begins anew whenever `inputs` change.
 * It is repeated every `everyMs`, and after `version` changes. Such a repeat waits for the load
 * under way, so a busy session cannot starve it. The last value stays until the next has come.
 */
export function useLoad(load, inputs, { everyMs, version } = {}) {
  const [state, setState] = useState({});
  const markStale = useRef();
  useLayoutEffect(() => markStale.current?.(), [version]);
  useLayoutEffect(() => {
    const controller = new AbortController();
    const { signal } = controller;
    (async () => {
      for (let failures = 0; !signal.aborted; await untilVisible(signal)) {
        const stale = new Promise((resolve) => (markStale.current = resolve));
        try {
          const value = await load(signal);
          if (!signal.aborted) setState({ value });
          failures = 0;
          await sleep(SHORTEST_GAP_MS);
          await (everyMs ? Promise.race([stale, sleep(everyMs)]) : stale);
        } catch (error) {
          if (!signal.aborted) setState((last) => ({ value: last.value, error }));
          await (error.isPassing ? pauseAfter(error, failures++) : stale);
        }
      }
    })();
    return () => controller.abort();
  }, inputs);
  return state;
}

/** Gives `run(work)`, which ignores a second click while the first is under way. */
export function useAction() {
  const [state, setState] = useState({});
  const isRunning = useRef(false);
  async function run(work) {
    if (isRunning.current) return;
    isRunning.current = true;
    setState({ busy: true });
    try {
      await work();
      setState({});
    } catch (error) {
      setState({ error });
    }
    isRunning.current = false;
  }
  return { ...state, run };
}
