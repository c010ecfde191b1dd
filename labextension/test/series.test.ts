import { expect, test } from "vitest";
import type { Metric, Point } from "../src/protocol";
import { curvesOf, measuresOf, withHoles } from "../src/series";

const CPU: Metric = {
  name: "cpu_percent",
  title: "CPU",
  unit: "percent",
  always_shown: true,
  noise: 0,
  sampled: true,
  scope: null,
};

function point(time: number, count: number, ranks: Record<number, number>): Point {
  const spread = { count, low: 1, median: 2, high: 3, ranks };
  return { time, job: 1, step: time, spreads: { cpu_percent: spread }, not_finite: [] };
}

function curves(points: Point[]) {
  const found = measuresOf(points, [CPU]).flatMap((measure) => curvesOf(points, measure));
  return Object.fromEntries(found.map(({ kind, rank, values }) => [rank ?? kind, values]));
}

test("a few ranks have a line each, which ends with the rank", () => {
  const points = [point(0, 2, { 0: 5, 1: 6 }), point(1, 1, { 0: 7 })];
  expect(curves(points)).toEqual({ 0: [5, 7], 1: [6, null] });
});

test("many have a median, a band and their outliers", () => {
  const points = [point(0, 2, { 0: 5, 1: 6 }), point(1, 9, { 7: 90 })];
  expect(curves(points)).toEqual({ low: [1, 1], median: [2, 2], high: [3, 3], 7: [null, 90] });
});

test("no line crosses a time without data", () => {
  const times = [...Array(20).keys(), 500];
  const points = withHoles(times.map((time) => point(time, 1, { 0: 1 })));
  expect(curves(points)[0]?.slice(-3)).toEqual([1, null, 1]);
});
