// Talking to the server, and the addresses of pages.

function query(parameters) {
  const given = Object.entries(parameters).filter(([, value]) => value != null);
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

async function call(url, options) {
  let response;
  try {
    response = await fetch(url, options);
  } catch {
    throw new Error("The dashboard's server does not answer.");
  }
  const body = await response.json().catch(() => null);
  if (response.ok && body) return body;
  const error = new Error(body?.error ?? `The server answered ${response.status}.`);
  throw Object.assign(error, { status: response.status });
}

export const get = (page, parameters = {}) => call(`api/${page}${query(parameters)}`);

export const command = (form, token) =>
  call("api/order", {
    method: "POST",
    headers: { "Content-Type": "application/json", "X-Regrow-Token": token },
    body: JSON.stringify(form),
  });

export const address = (page, parameters = {}) => `#/${page}${query(parameters)}`;

export function here() {
  const [, page, rest] = location.hash.match(/^#\/([\w-]*)\??(.*)$/) ?? [];
  return { page: page ?? "", asked: Object.fromEntries(new URLSearchParams(rest)) };
}

/** Go to an address without adding to the browser's history. */
export const adjust = (page, parameters) => location.replace(address(page, parameters));
