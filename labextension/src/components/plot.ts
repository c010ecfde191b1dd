import uPlot from "uplot";
import { clock } from "../format";
import type { EventRow } from "../protocol";
import type { Curve, Measure } from "../series";

export const HEIGHT = 130;
const RANK_COLOURS = [
  "#3b8bd9",
  "#ef8a2f",
  "#3aa66a",
  "#b06ad0",
  "#1fb0c0",
  "#c9a716",
  "#e268a8",
  "#9c7a5c",
];
const ROOM_FOR_A_MARK = 9;

/** A start and an end, a number of latest seconds, or null for the whole run. */
export type Window = [number, number] | number | null;

export const MARKS = [
  {
    title: "kill or loss",
    glyph: "✕",
    colour: "--cs-bad",
    kinds: ["kill", "node_lost", "rank_failed", "restart"],
  },
  { title: "join", glyph: "▲", colour: "--cs-good", kinds: ["node_ready"] },
  { title: "job", glyph: "▸", colour: "--cs-brand", kinds: ["job_submitted"] },
  { title: "checkpoint", glyph: "◆", colour: "--cs-dim", kinds: ["checkpoint"] },
];

export function colourOf({ kind, rank = 0 }: Curve, index: number, many: boolean): string {
  if (kind !== "rank") return RANK_COLOURS[0] as string;
  return RANK_COLOURS[many ? index - 2 : rank % RANK_COLOURS.length] as string;
}

export interface PlotSource {
  element: HTMLElement;
  measure: Measure;
  curves: Curve[];
  /** Charts with the same key share their cursor. */
  cursorKey: string;
  events(): EventRow[];
  onCursor(index: number | null): void;
  onZoom(window: Window): void;
}

export function makePlot(source: PlotSource): uPlot {
  const { element, measure, curves } = source;
  // Read at each draw, so that a change of theme shows.
  const theme = (name: string) => () => getComputedStyle(element).getPropertyValue(name);
  const many = curves[0]?.kind === "high";
  const axis = {
    stroke: theme("--cs-dim"),
    font: `10px ${theme("--cs-font")()}`,
    grid: { stroke: theme("--cs-grid"), width: 1 },
    ticks: { show: false },
  };
  const options: uPlot.Options = {
    width: element.clientWidth,
    height: HEIGHT,
    padding: [12, 24, 0, 0],
    legend: { show: false },
    scales: {
      y: { range: (_, low, high) => uPlot.rangeNum(measure.steady ? 0 : low, high, 0.1, true) },
    },
    axes: [
      {
        ...axis,
        size: 22,
        gap: 6,
        space: 70,
        incrs: TICK_SECONDS,
        values: (_, ticks) => ticks.map(clock),
      },
      { ...axis, size: 50, gap: 3, space: 24, values: (_, ticks) => ticks.map(measure.format) },
    ],
    series: [
      {},
      ...curves.map((curve, index) => ({
        stroke: colourOf(curve, index, many),
        width: curve.kind === "high" || curve.kind === "low" ? 0 : 1.5,
        points: { size: 3, fill: colourOf(curve, index, many), show: true, filter: lonePoints },
      })),
    ],
    bands: many ? [{ series: [1, 2], fill: `${RANK_COLOURS[0]}38` }] : [],
    cursor: {
      y: false,
      sync: { key: source.cursorKey },
      drag: { x: true, y: false, setScale: false },
      bind: {
        dblclick: () => () => {
          source.onZoom(null);
          return null;
        },
      },
    },
    hooks: {
      setCursor: [(plot) => source.onCursor(plot.cursor.idx ?? null)],
      setSelect: [
        (plot) => {
          const { left, width } = plot.select;
          if (width > 4)
            source.onZoom([plot.posToVal(left, "x"), plot.posToVal(left + width, "x")]);
          plot.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
        },
      ],
      draw: [(plot) => drawMarks(plot, source.events(), (name) => theme(name)())],
    },
  };
  return new uPlot(options, [[], ...curves.map(() => [])], element);
}

const TICK_SECONDS = [
  1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 86400, 604800,
];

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

function drawMarks(plot: uPlot, events: EventRow[], colour: (name: string) => string): void {
  const { ctx: pen, bbox: box } = plot;
  const ratio = devicePixelRatio;
  pen.save();
  Object.assign(pen, {
    font: `${9 * ratio}px sans-serif`,
    textAlign: "center",
    textBaseline: "bottom",
  });
  pen.lineWidth = ratio;
  pen.setLineDash([2 * ratio, 3 * ratio]);
  const taken: number[] = [];
  for (const { glyph, kinds, colour: name } of MARKS) {
    pen.fillStyle = pen.strokeStyle = colour(name);
    for (const event of events.filter(({ kind }) => kinds.includes(kind))) {
      const x = plot.valToPos(event.time, "x", true);
      const inside = x >= box.left && x <= box.left + box.width;
      if (!inside || taken.some((other) => Math.abs(other - x) < ROOM_FOR_A_MARK * ratio)) continue;
      taken.push(x);
      pen.fillText(glyph, x, box.top);
      if (event.kind === "checkpoint") continue;
      pen.beginPath();
      pen.moveTo(x, box.top);
      pen.lineTo(x, box.top + box.height);
      pen.stroke();
    }
  }
  pen.restore();
}
