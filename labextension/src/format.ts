export const whole = (number: number) => Math.round(number).toLocaleString("en");

export function counted(number: number, noun: string): string {
  return `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
}

export function duration(seconds: number): string {
  const minutes = Math.floor(seconds / 60);
  if (minutes >= 48 * 60) return `${Math.round(minutes / 1440)} days`;
  if (minutes >= 10 * 60) return `${Math.round(minutes / 60)} h`;
  if (minutes >= 60) return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
  return minutes >= 2 ? `${minutes} min` : `${Math.round(seconds)} s`;
}

export function figure(value: number, digits = 4): string {
  const size = Math.abs(value);
  if (size >= 1e6 || (size > 0 && size < 1e-3))
    return value.toExponential(2).replace(/\.?0*e/, "e");
  return String(size >= 1000 ? Math.round(value) : Number(value.toPrecision(digits)));
}

export const percent = (value: number) => `${figure(value, 3)}%`;

export function bytes(size: number): string {
  return size >= 1e9 ? `${figure(size / 1e9, 3)} GB` : `${figure(size / 1e6, 3)} MB`;
}

export function pace(seconds: number): string {
  return seconds >= 1 ? `${figure(seconds, 3)} s` : `${figure(seconds * 1000, 3)} ms`;
}

/** As on a stopwatch: 1:05, or 2:01:05. */
export function elapsed(seconds: number): string {
  const total = Math.max(0, Math.round(seconds));
  const [hours, minutes] = [Math.floor(total / 3600), Math.floor(total / 60) % 60];
  const padded = (part: number) => String(part).padStart(2, "0");
  return `${hours ? `${hours}:${padded(minutes)}` : minutes}:${padded(total % 60)}`;
}

const CLOCK = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });

export const clock = (time: number) => CLOCK.format(time * 1000);

export const who = (rank: number, role: string) => role || `Rank ${rank}`;
