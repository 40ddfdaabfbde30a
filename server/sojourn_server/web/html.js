// Templates make elements. A value that is put into one is always text, and never markup.

import htm from "./vendor/htm.js";
import { h } from "./vendor/preact.js";

export * from "./vendor/preact-hooks.js";
export const html = htm.bind(h);
