import { bytes, figure, pace, percent } from "./format";
import type { Metric, Point, Spread } from "./protocol";

const LINES = 8;
const OUTLIERS = 3;
const REPORTED = "reported:";
const MOST_REPORTED = 12;

export interface Measure {
  name: string;
  title: string;
  format: (value: number) => string;
  /** It is sampled every second, so a missing value breaks the line. */
  steady: boolean;
}

const FORMATS = { percent, bytes, seconds: pace, count: figure };

/** Those that the points have: the loss, the user's other values, and then the load. */
export function measuresOf(points: Point[], metrics: Metric[] = []): Measure[] {
  const names = new Set(points.flatMap((point) => Object.keys(point.spreads)));
  const reported = [...names]
    .filter((name) => name.startsWith(REPORTED) && name !== `${REPORTED}total_steps`)
    .sort((a, b) => Number(b.includes("loss")) - Number(a.includes("loss")))
    .slice(0, MOST_REPORTED)
    .map((name) => ({ name, title: name.slice(REPORTED.length), format: figure, steady: false }));
  const ours = metrics
    .filter(({ name }) => names.has(name))
    .map(({ name, title, unit, sampled }) => ({
      name,
      title,
      format: FORMATS[unit],
      steady: sampled,
    }));
  return [...reported, ...ours];
}

export const isReported = (measure: Measure) => measure.name.startsWith(REPORTED);

export const mentions = (point: Point, { name }: Measure) =>
  name in point.spreads || point.not_finite.includes(name);

/** A line is drawn across undefined, and broken at null. */
export type Values = (number | null | undefined)[];

export interface Curve {
  kind: "rank" | "median" | "low" | "high";
  rank?: number;
  values: Values;
}

export function curvesOf(points: Point[], measure: Measure): Curve[] {
  const spreads = points.map((point) => point.spreads[measure.name]);
  const along = (pick: (spread: Spread) => number | undefined): Values =>
    spreads.map((spread) => (spread ? (pick(spread) ?? null) : measure.steady ? null : undefined));
  const many = spreads.some((spread) => spread && spread.count > LINES);
  const seen = new Map<number, number>();
  for (const spread of spreads) {
    const ranks = spread && spread.count > LINES === many ? Object.keys(spread.ranks) : [];
    for (const rank of ranks.map(Number)) seen.set(rank, (seen.get(rank) ?? 0) + 1);
  }
  const often = many ? spreads.filter(Boolean).length / 20 : 0; // any rank is far off now and then
  const curves = [...seen]
    .filter(([, times]) => times > often)
    .sort((a, b) => b[1] - a[1])
    .slice(0, many ? OUTLIERS : LINES)
    .sort((a, b) => a[0] - b[0])
    .map(([rank]): Curve => ({ kind: "rank", rank, values: along((s) => s.ranks[rank]) }));
  const band = (["high", "low", "median"] as const).map((kind): Curve => ({
    kind,
    values: along((spread) => spread[kind]),
  }));
  return many ? [...band, ...curves] : curves;
}

/** With an empty point in each stretch of time that has none, so that no line crosses it. */
export function withHoles(points: Point[]): Point[] {
  const gaps = points.slice(1).map((point, index) => point.time - (points[index]?.time ?? 0));
  const usual = gaps.toSorted((a, b) => a - b)[Math.floor(gaps.length * 0.9)] ?? 0;
  return points.flatMap((point, index) =>
    (gaps[index] ?? 0) > 4 * usual
      ? [point, { ...point, time: point.time + usual, spreads: {}, not_finite: [] }]
      : point,
  );
}
