// Numbers and times in words. Times are in seconds, by the server's clock.

let skew = 0;

/** `Date` would drop the microseconds, and many steps take less than a millisecond. */
export function seconds(iso) {
  const [, whole, fraction] = iso.match(/^([^.Z]+)(\.\d+)?/);
  return Date.parse(`${whole}Z`) / 1000 + Number(fraction ?? 0);
}

export const setClock = (iso) => (skew = seconds(iso) - Date.now() / 1000);
export const now = () => Date.now() / 1000 + skew;

export const count = (number) => number.toLocaleString("en-US");
export const plural = (number, one, many = `${one}s`) =>
  `${count(number)} ${number === 1 ? one : many}`;
export const percent = (share) => `${(share * 100).toFixed(share > 0 && share < 0.1 ? 1 : 0)}%`;

export const short = (number) =>
  number.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 3 });

const UNITS = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"], [1e-3, "ms"], [1e-6, "µs"]];

export function duration(length, digits = 3) {
  const [size, unit] = UNITS.find(([size]) => length >= size * 0.9995) ?? [];
  if (!unit) return "0";
  const amount = length / size;
  return `${digits ? Number(amount.toPrecision(digits)) : Math.round(amount)} ${unit}`;
}

export function ago(iso) {
  const age = now() - seconds(iso);
  if (Math.abs(age) < 1) return "just now";
  return age > 0 ? `${duration(age, 0)} ago` : `in ${duration(-age, 0)}`;
}

export const moment = (iso) => `${iso.slice(0, 19).replace("T", " ")} UTC`;
