import { expect, test } from "vitest";
import type { Curve, Mark, Point } from "../src/protocol";
import { byJob, byRank, smoothed } from "../src/series";

function point(time: number, count: number, ranks: Record<number, number>): Point {
  const [spread, mean] = [{ count, low: 1, median: 2, high: 3, ranks }, ranks[0] ?? null];
  const figures = { mean, least: mean, most: mean, not_finite: mean === null };
  return { time, step: 10 * time, readings: 1, ...figures, spread };
}

function curve(points: Point[], job = 1): Curve {
  return { job, name: "reported:loss", points, level: 0, settled: 0, kept: 0 };
}

const mark = (kind: Mark["kind"], time: number): Mark => ({ job: 1, time, kind });
const falling = [1, 2, 3].map((time) => point(time, 1, { 0: 10 - time }));

function lines(points: Point[], steady = true, marks: Mark[] = []) {
  const found = byRank(curve(points), steady, marks).lines;
  return Object.fromEntries(found.map((l) => [l.kind === "rank" ? l.label : l.kind, l.ys]));
}

test("a few ranks have a line each, which ends with the rank", () => {
  const points = [point(0, 2, { 0: 5, 1: 6 }), point(1, 1, { 0: 7 })];
  expect(lines(points)).toEqual({ "[0]": [5, 7], "[1]": [6, null] });
});

test("many have a median, a band and their outliers", () => {
  const points = [point(0, 2, { 0: 5, 1: 6 }), point(1, 9, { 7: 90 })];
  expect(lines(points)).toEqual({ low: [1, 1], median: [2, 2], high: [3, 3], "[7]": [null, 90] });
});

test("no line crosses a time without samples, but one joins rare reports", () => {
  const points = [0, 1, 500].map((time) => point(time, 1, { 0: 1 }));
  expect(lines(points)["[0]"]).toEqual([1, 1, null, 1]);
  expect(lines(points, false)["[0]"]).toEqual([1, 1, 1]);
});

test("no line crosses the time in which its rank was gone", () => {
  const points = [point(0, 2, { 0: 5, 1: 6 }), point(1, 1, { 0: 4 }), point(2, 2, { 0: 3, 1: 2 })];
  expect(lines(points, false)["[1]"]).toEqual([6, 2]);
  expect(lines(points, false, [mark("kill", 0.5)])["[1]"]).toEqual([6, null, 2]);
});

test("no line crosses a pause", () => {
  const marks = [mark("pause", 2.1), mark("resume", 2.9)];
  expect(lines(falling, false, marks)["[0]"]).toEqual([9, 8, null, 7]);
});

test("jobs are overlaid by step or from their own start, and a kill sits on its job's line", () => {
  const later = falling.map((each) => ({ ...each, time: each.time + 100 }));
  const runs = [
    { curve: curve(falling), began: 0 },
    { curve: curve(later, 2), began: 100 },
  ];
  const [byStep, byTime] = (["step", "time"] as const).map((axis) =>
    byJob(runs, [mark("kill", 2.5)], { axis, smoothing: 0 }),
  );
  expect(byStep?.lines.map(({ xs }) => xs.join())).toEqual(["10,20,30", "10,20,30"]);
  expect(byTime?.lines.map(({ xs }) => xs.join())).toEqual(["1,2,3", "1,2,3"]);
  expect(byStep?.signs).toEqual([{ kind: "kill", x: 20, y: 8 }]);
});

test("smoothing starts at the first value, and goes on after a NaN", () => {
  const points = [point(0, 1, { 0: 6 }), point(1, 1, {}), point(2, 1, { 0: 3 })];
  expect(smoothed(points, 0)).toEqual([6, null, 3]);
  expect(smoothed(points, 0.5)).toEqual([6, null, expect.closeTo(4)]);
});
