// Talking to the server, and the addresses of pages.

const TIMEOUT_MS = 60_000; // or a request that hangs would stop its part's refreshes for good

const TOKEN = `regrow token for ${location.pathname}`;
let remembered = null; // a browser may be set to refuse all storage

export function token() {
  try {
    return sessionStorage.getItem(TOKEN) ?? remembered;
  } catch {
    return remembered;
  }
}

/** It lasts as long as the tab. `null` forgets it. */
export function keepToken(value) {
  remembered = value;
  try {
    if (value == null) sessionStorage.removeItem(TOKEN);
    else sessionStorage.setItem(TOKEN, value);
  } catch {
    // It then lasts until the page is loaded again.
  }
}

function query(parameters) {
  const given = Object.entries(parameters).filter(([, value]) => value != null);
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

/** An error is `ours` if the dashboard itself gave it, and not the network or a proxy. */
async function call(url, options) {
  let response;
  try {
    response = await fetch(url, { ...options, signal: AbortSignal.timeout(TIMEOUT_MS) });
  } catch {
    throw new Error("The dashboard's server does not answer.");
  }
  const body = await response.json().catch(() => null);
  if (response.ok && body) return body;
  const ours = typeof body?.error === "string";
  const text = response.ok ? "The server's answer cannot be read." : `The server answered ${response.status}.`;
  throw Object.assign(new Error(ours ? body.error : text), { status: response.status, ours });
}

export const get = (page, parameters = {}) =>
  call(`api/${page}${query(parameters)}`, { headers: token() ? { "X-Regrow-Token": token() } : {} });

export const command = (form, token, route = "order") =>
  call(`api/${route}`, {
    method: "POST",
    headers: { "Content-Type": "application/json", "X-Regrow-Token": token },
    body: JSON.stringify(form),
  });

export const address = (page, parameters = {}) => `#/${page}${query(parameters)}`;

export function here() {
  const [, page, rest] = location.hash.match(/^#\/([\w-]*)\??(.*)$/) ?? [];
  return { page: page ?? "", asked: Object.fromEntries(new URLSearchParams(rest)) };
}

export const go = (page, parameters) => location.assign(address(page, parameters));

/** Go to an address without adding to the browser's history. */
export const adjust = (page, parameters) => location.replace(address(page, parameters));
