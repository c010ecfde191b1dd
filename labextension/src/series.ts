/** Turns curves into what a chart draws. */
import { bytes, figure, pace, percent } from "./format";
import type { Curve, Mark, Metric, Point, Spread } from "./protocol";

const LINES = 8;
const OUTLIERS = 3;
const REPORTED = "reported:";
const FORMATS = { percent, bytes, seconds: pace, count: figure };
const COLOURS = [
  ...["#3b8bd9", "#ef8a2f", "#3aa66a", "#b06ad0", "#1fb0c0"],
  ...["#c9a716", "#e268a8", "#9c7a5c", "#7f8fa6", "#e0564c"],
];

const colourOf = (index: number) => COLOURS[index % COLOURS.length] as string;

/** A job's line looks the same whichever others are shown. */
export function lookOf(job: number) {
  return { colour: colourOf(job - 1), dashed: Math.floor((job - 1) / COLOURS.length) % 2 === 1 };
}

export interface Measure {
  title: string;
  format: (value: number) => string;
  /** It is sampled every second, so a missing value breaks the line. */
  steady: boolean;
}

/** A line is broken at null. */
export interface Line {
  kind: "rank" | "median" | "low" | "high" | "job";
  label: string;
  colour: string;
  dashed?: boolean;
  xs: number[];
  ys: (number | null)[];
}

/** The least and the most behind each point of a line that shows means. */
export interface Extent {
  colour: string;
  bars: { x: number; least: number; most: number }[];
}

/** Something that happened at `x`. With a `y` it sits on a line, and otherwise above the chart. */
export interface Sign {
  kind: Mark["kind"] | "nan";
  x: number;
  y?: number;
}

export interface Drawing {
  lines: Line[];
  extents: Extent[];
  signs: Sign[];
}

export const isReported = (name: string) => name.startsWith(REPORTED);

export function measureOf(name: string, metrics: Metric[]): Measure {
  const metric = metrics.find((each) => each.name === name);
  return metric
    ? { title: metric.title, format: FORMATS[metric.unit], steady: metric.sampled }
    : { title: name.replace(REPORTED, ""), format: figure, steady: false };
}

/** One job's curve over the time of day: a line a rank, or for many a band and the outliers. */
export function byRank(curve: Curve, steady: boolean, marks: Mark[]): Drawing {
  const points = curve.points.toSorted((a, b) => a.time - b.time);
  const holes = steady ? gapsIn(points) : holdsIn(marks);
  const spreads = points.flatMap(({ spread }) => spread ?? []);
  const many = spreads.some(({ count }) => count > LINES);

  const changes = marks.filter(({ kind }) => kind === "kill" || kind === "rescale");
  const telling = many && !steady ? points.filter(hasMostRanks) : points;

  function along(pick: (spread: Spread) => number | undefined, breaks: boolean) {
    let lastSeen = Infinity;
    const corners = telling.flatMap(({ time, spread }): Corner[] => {
      const value = spread ? pick(spread) : null;
      if (value !== undefined) lastSeen = time;
      // A rank may skip a report, but one that is missing after a change of nodes has left.
      const hasLeft = () => changes.some((change) => change.time > lastSeen && change.time < time);
      return value === undefined && !breaks && !hasLeft() ? [] : [[time, value ?? null]];
    });
    return withHoles(corners, holes);
  }

  const ranks = usualRanks(spreads, many).map((rank, place): Line => {
    const colour = colourOf(many ? place + 1 : rank);
    const corners = along((spread) => spread.ranks[rank], many || steady);
    return { kind: "rank", label: `[${rank}]`, colour, ...corners };
  });
  const band = (many ? (["high", "low", "median"] as const) : []).map((kind): Line => ({
    kind,
    label: kind === "median" ? kind : "10–90%",
    colour: colourOf(0),
    ...along((spread) => spread[kind], true),
  }));
  const hidden = points.filter(({ readings }) => many || readings > 1);
  return {
    lines: [...band, ...ranks],
    extents: [extentOf(hidden, ({ time }) => time, colourOf(0))],
    signs: [
      ...points.filter((p) => p.not_finite).map(({ time }): Sign => ({ kind: "nan", x: time })),
      ...marks.map(({ kind, time }) => ({ kind, x: time })),
    ],
  };
}

export interface Overlay {
  axis: "step" | "time";
  /** From 0 to below 1, as in TensorBoard. */
  smoothing: number;
}

export interface Run {
  curve: Curve;
  began: number | null;
}

/** A line a job, of the mean over its ranks. */
export function byJob(runs: Run[], marks: Mark[], { axis, smoothing }: Overlay): Drawing {
  const drawing: Drawing = { lines: [], extents: [], signs: [] };
  for (const { curve, began } of runs) {
    const own = marks.filter(({ job }) => job === curve.job);
    const origin = began ?? curve.points[0]?.time ?? 0;
    let count = -1; // Reports without a step are counted.
    const placed = curve.points.map((point) => {
      count += point.readings;
      return { ...point, x: axis === "time" ? point.time - origin : (point.step ?? count) };
    });
    const points = placed.toSorted((a, b) => a.x - b.x);
    const means = smoothed(points, smoothing);
    const holes = axis === "time" ? holdsIn(own).map((time) => time - origin) : [];
    const corners = points.map(({ x }, index): Corner => [x, means[index] ?? null]);
    const { colour, dashed } = lookOf(curve.job);
    const label = String(curve.job);
    drawing.lines.push({ kind: "job", label, colour, dashed, ...withHoles(corners, holes) });
    drawing.extents.push(extentOf(points, ({ x }) => x, colour));
    for (const { x } of points.filter((p) => p.not_finite)) drawing.signs.push({ kind: "nan", x });
    for (const { kind, time } of own.filter(({ kind }) => kind === "kill" || kind === "rescale")) {
      const before = placed.findLast((point) => point.time <= time) ?? placed[0];
      const corner = before && corners[points.indexOf(before)];
      if (corner) drawing.signs.push({ kind, x: corner[0], y: corner[1] ?? undefined });
    }
  }
  return drawing;
}

/** A moving average that is not drawn to 0 at its start. Finer points weigh less. */
export function smoothed(points: Point[], smoothing: number): (number | null)[] {
  const coarsest = Math.max(...points.map(({ readings }) => readings));
  let [average, weight] = [0, 0];
  return points.map(({ mean, readings }) => {
    if (mean === null) return null;
    const decay = smoothing ** (readings / coarsest);
    weight = decay * weight + (1 - decay);
    const share = (1 - decay) / weight;
    return (average = (1 - share) * average + share * mean);
  });
}

/** The item whose place is nearest to `x`. */
export function nearest<T>(items: T[], placeOf: (item: T) => number, x: number): T | undefined {
  const distance = (item: T) => Math.abs(placeOf(item) - x);
  return items.length ? items.reduce((a, b) => (distance(b) < distance(a) ? b : a)) : undefined;
}

type Corner = [number, number | null];

function withHoles(corners: Corner[], holes: number[]): Pick<Line, "xs" | "ys"> {
  const [first, last] = [corners[0]?.[0] ?? 0, corners.at(-1)?.[0] ?? 0];
  const within = holes.filter((x) => x > first && x < last).map((x): Corner => [x, null]);
  const all = [...corners, ...within].sort((a, b) => a[0] - b[0]);
  return { xs: all.map(([x]) => x), ys: all.map(([, y]) => y) };
}

/** A time within each stretch in which the job was held. */
function holdsIn(marks: Mark[]): number[] {
  return marks.filter(({ kind }) => kind === "resume" || kind === "breakpoint").map((m) => m.time);
}

/** A time within each stretch in which the samples of every second are missing. */
function gapsIn(points: Point[]): number[] {
  return points.flatMap(({ time, readings }, index) => {
    const before = points[index - 1]?.time ?? time;
    return time - before > 4 * readings ? (before + time) / 2 : [];
  });
}

/** The few ranks that are ahead of the others say nothing about the median. */
function hasMostRanks({ spread }: Point, index: number, points: Point[]): boolean {
  const before = points.slice(Math.max(0, index - 20), index).map((p) => p.spread?.count ?? 0);
  return !spread || 2 * spread.count >= Math.max(...before);
}

function usualRanks(spreads: Spread[], many: boolean): number[] {
  const seen = new Map<number, number>();
  for (const spread of spreads.filter(({ count }) => count > LINES === many)) {
    for (const rank of Object.keys(spread.ranks).map(Number)) {
      seen.set(rank, (seen.get(rank) ?? 0) + 1);
    }
  }
  const often = many ? spreads.length / 20 : 0; // any rank is far off now and then
  return [...seen]
    .filter(([, times]) => times > often)
    .sort((a, b) => b[1] - a[1])
    .slice(0, many ? OUTLIERS : LINES)
    .map(([rank]) => rank)
    .sort((a, b) => a - b);
}

function extentOf<P extends Point>(points: P[], xOf: (point: P) => number, colour: string): Extent {
  const bars = points.flatMap((point) => {
    const { least, most } = point;
    return least === null || most === null || least === most ? [] : { x: xOf(point), least, most };
  });
  return { colour, bars };
}
