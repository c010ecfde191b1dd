import { useEffect, useLayoutEffect, useMemo, useRef } from "preact/hooks";
import uPlot from "uplot";
import { clock, elapsed, whole } from "../format";
import type { Drawing, Measure, Sign } from "../series";
import { paintExtents, paintSigns, SIGNS } from "./paint";

export type Range = [number, number];

const SECONDS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 86400];
const WEEKS = [1, 4, 52].map((weeks) => weeks * 604800);
const STEPS = [...Array(16).keys()].flatMap((power) => [1, 2, 5].map((n) => n * 10 ** power));
const AXES = {
  clock: { format: clock, incrs: [...SECONDS, ...WEEKS] },
  time: { format: elapsed, incrs: [...SECONDS, ...WEEKS] },
  step: { format: whole, incrs: STEPS },
};

interface Props {
  drawing: Drawing;
  measure: Measure;
  axis: keyof typeof AXES;
  range: Range;
  log: boolean;
  /** Plots with the same key share their cursor. */
  cursorKey?: string;
  onCursor(x: number | null): void;
  onZoom(range: Range | null): void;
}

/** It fills its box, whose height the style sheet sets. */
export function Plot(props: Props) {
  const { drawing, log, axis, range } = props;
  const box = useRef<HTMLDivElement>(null);
  const plot = useRef<uPlot>(null);
  const latest = useRef(props);
  latest.current = props;
  const shape = [log, axis, ...drawing.lines.map((line) => line.label + line.colour)].join();

  useLayoutEffect(() => {
    const element = box.current;
    if (!element) return;
    const made = (plot.current = makePlot(element, () => latest.current));
    const size = new ResizeObserver(() => {
      const { clientWidth: width, clientHeight: height } = element;
      if (width) made.setSize({ width, height });
    });
    size.observe(element);
    return () => {
      size.disconnect();
      made.destroy();
    };
  }, [shape]);
  useLayoutEffect(() => {
    const shown = (y: number | null) => (log && y !== null && y <= 0 ? null : y);
    const tables = drawing.lines.map(({ xs, ys }): uPlot.AlignedData => [xs, ys.map(shown)]);
    plot.current?.setData(tables.length ? uPlot.join(tables) : [range, [null, null]]);
  }, [drawing, shape, ...range]);
  useEffect(() => {
    const theme = new MutationObserver(() => plot.current?.redraw(false));
    theme.observe(document.body, { attributeFilter: ["data-jp-theme-name", "class"] });
    return () => theme.disconnect();
  }, []);

  const signs = [...new Set(drawing.signs.map(({ kind }) => kind))].join(" ");
  const [, top] = useMemo(() => heights(props), [drawing, log, ...range]);
  return (
    <div
      ref={box}
      class="cs-plot"
      data-signs={signs}
      data-top={top}
      data-scale={log ? "log" : "linear"}
    />
  );
}

/** Only the signs that are in use. */
export function SignLegend({ signs }: { signs: Pick<Sign, "kind">[] }) {
  const used = SIGNS.filter(({ kind }) => signs.some((sign) => sign.kind === kind));
  return (
    <>
      {used.map(({ title, glyph, colour }) => (
        <span key={title} class="cs-dim">
          <span style={{ color: `var(${colour})` }}>{glyph}</span> {title}
        </span>
      ))}
    </>
  );
}

function makePlot(element: HTMLElement, now: () => Props): uPlot {
  const { drawing, log, axis, cursorKey } = now();
  // Read at each draw, so that a change of theme shows.
  const theme = (name: string) => getComputedStyle(element).getPropertyValue(name);
  const look = {
    stroke: () => theme("--cs-dim"),
    font: `10px ${theme("--cs-font")}`,
    grid: { stroke: () => theme("--cs-grid"), width: 1 },
    ticks: { show: false },
  };
  const labels = (format: (value: number) => string, ticks: (number | null)[]) =>
    ticks.map((tick) => (tick === null ? "" : format(tick)));
  const series = drawing.lines.map(({ kind, colour, dashed }) => ({
    stroke: colour,
    width: kind === "high" || kind === "low" ? 0 : 1.5,
    dash: dashed ? [5, 3] : undefined,
    points: { size: 4, fill: colour, show: true, filter: lonePoints },
  }));
  const [first] = drawing.lines;
  const options: uPlot.Options = {
    width: element.clientWidth,
    height: element.clientHeight,
    padding: [12, 24, 0, 0],
    legend: { show: false },
    scales: {
      x: { time: false, range: () => widened(now().range) },
      y: { distr: log ? 3 : 1, range: () => heights(now()) },
    },
    axes: [
      {
        ...{ ...look, size: 22, gap: 6, space: 70, incrs: AXES[axis].incrs },
        values: (_, ticks) => labels(AXES[axis].format, ticks),
      },
      {
        ...{ ...look, size: 54, gap: 3, space: 24 },
        values: (_, ticks) => labels(now().measure.format, ticks),
      },
    ],
    series: [{}, ...(series.length ? series : [{}])],
    bands: first?.kind === "high" ? [{ series: [1, 2], fill: `${first.colour}38` }] : [],
    cursor: {
      y: false,
      points: { show: false },
      ...(cursorKey && { sync: { key: cursorKey } }),
      drag: { x: true, y: false, setScale: false },
      bind: {
        dblclick: () => () => {
          now().onZoom(null);
          return null;
        },
      },
    },
    hooks: {
      setCursor: [
        (plot) => {
          const left = plot.cursor.left ?? -1;
          now().onCursor(left < 0 ? null : plot.posToVal(left, "x"));
        },
      ],
      setSelect: [
        (plot) => {
          const { left, width } = plot.select;
          if (width > 4) now().onZoom([plot.posToVal(left, "x"), plot.posToVal(left + width, "x")]);
          plot.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
        },
      ],
      drawAxes: [(plot) => paintExtents(plot, now().drawing.extents)],
      draw: [(plot) => paintSigns(plot, now().drawing.signs, theme)],
    },
  };
  return new uPlot(options, [[], ...options.series.slice(1).map(() => [])], element);
}

const widened = ([start, end]: Range): Range => (end > start ? [start, end] : [start - 1, end + 1]);

/** From the least to the most of what is in view, with the extremes behind the lines. */
function heights({ drawing, range: [start, end], log, measure }: Props): uPlot.Range.MinMax {
  let [low, high] = [Infinity, -Infinity];
  function include(x: number, y: number | null) {
    if (y === null || x < start || x > end || (log && y <= 0)) return;
    [low, high] = [Math.min(low, y), Math.max(high, y)];
  }
  for (const { xs, ys } of drawing.lines) xs.forEach((x, index) => include(x, ys[index] ?? null));
  for (const { x, least, most } of drawing.extents.flatMap(({ bars }) => bars)) {
    include(x, least);
    include(x, most);
  }
  if (low > high) return [log ? 0.1 : 0, 1];
  if (log) return uPlot.rangeLog(low, high, 10, high / low < 10);
  return uPlot.rangeNum(measure.steady ? 0 : low, high, 0.1, true);
}

/** A value with a hole on both sides is part of no line, and would not be seen. */
function lonePoints(plot: uPlot, series: number): number[] {
  const known = [...(plot.data[series] ?? [])].flatMap((value, index) =>
    value === undefined ? [] : { value, index },
  );
  const isHole = (index: number) => (known[index]?.value ?? null) === null;
  return known
    .filter((_, at) => !isHole(at) && isHole(at - 1) && isHole(at + 1))
    .map((k) => k.index);
}
