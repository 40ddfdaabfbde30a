// The viewer's token. It stays with this tab, and leaves it only in the Authorization header.

const KEY = "sojourn.token";

/** Has the event "refused" when the server wants another token. */
export const tokenEvents = new EventTarget();

let token = withStorage((storage) => storage.getItem(KEY)) ?? "";

export const currentToken = () => token;

export function setToken(value) {
  token = value;
  withStorage((storage) => (value ? storage.setItem(KEY, value) : storage.removeItem(KEY)));
}

function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    // Where the browser blocks storage, the token lasts until the page is reloaded.
    return null;
  }
}
