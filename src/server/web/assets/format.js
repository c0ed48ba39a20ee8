// Numbers and durations, for people.

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const rounded = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, notation: "compact" });

export const count = (number) => (number == null ? "–" : whole.format(number));

export const roughly = (number) => (number == null ? "–" : rounded.format(number));

export function duration(ms) {
  if (ms == null) return "–";
  if (ms === 0) return "0 ms";
  if (ms < 0.9995) return `${roughly(ms * 1000)} µs`;
  if (ms < 999.5) return `${roughly(ms)} ms`;
  if (ms < 60_000) return `${roughly(ms / 1000)} s`;
  const [seconds, minutes, hours] = [1000, 60_000, 3_600_000].map((unit) => Math.floor(ms / unit));
  if (hours < 1) return `${minutes} min ${seconds % 60} s`;
  if (hours < 24) return `${hours} h ${minutes % 60} min`;
  return `${Math.floor(hours / 24)} d ${hours % 24} h`;
}
