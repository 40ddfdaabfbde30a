// Every view has a link. It is in the fragment, so it works under any prefix that a proxy adds.

import { useLayoutEffect, useState } from "./html.js";

export function link(parts, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value);
  const search = given.length ? `?${new URLSearchParams(given)}` : "";
  return `#/${parts.map(encodeURIComponent).join("/")}${search}`;
}

export const sessionLink = (sessionId, ...rest) => link(["sessions", sessionId, ...rest]);

export function go(target) {
  location.hash = target;
}

export function useRoute() {
  const [hash, setHash] = useState(location.hash);
  useLayoutEffect(() => {
    const follow = () => setHash(location.hash);
    addEventListener("hashchange", follow);
    return () => removeEventListener("hashchange", follow);
  }, []);
  const [, path, search] = hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  const query = Object.fromEntries(new URLSearchParams(search));
  return { parts: path.split("/").filter(Boolean).map(decoded), query };
}

function decoded(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    return part;
  }
}

export function useTitle(title) {
  useLayoutEffect(() => {
    document.title = `${title} · Sojourn`;
  }, [title]);
}
