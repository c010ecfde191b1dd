import { useEffect, useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import type uPlot from "uplot";
import { clock } from "../format";
import type { EventRow, Metric, Point } from "../protocol";
import { curvesOf, measuresOf, mentions, withHoles, type Curve, type Measure } from "../series";
import { Hint, Section } from "./basics";
import { colourOf, HEIGHT, makePlot, MARKS, type Window } from "./plot";

const LAST = { 0: "Whole run", 60: "Last minute", 600: "Last 10 minutes", 3600: "Last hour" };

interface Props {
  points?: Point[];
  metrics?: Metric[];
  events: EventRow[];
  window: Window;
  onZoom: (window: Window) => void;
}

export function Charts({ points: given, metrics, events, window, onZoom }: Props) {
  const points = useMemo(() => {
    const since = typeof window === "number" ? (given?.at(-1)?.time ?? 0) - window : 0;
    return withHoles(given?.filter(({ time }) => time >= since) ?? []);
  }, [given, window]);
  const measures = useMemo(() => measuresOf(points, metrics), [points, metrics]);
  const [cursor, setCursor] = useState<number | null>(null);
  const cursorKey = useMemo(() => String(Math.random()), []); // ids repeat between views
  const at = cursor === null ? undefined : points[cursor];

  const tools = (
    <div class="cs-filters">
      {at && (
        <span class="cs-at">
          {clock(at.time)}
          {at.step !== null && `, step ${at.step.toLocaleString("en")}`}
        </span>
      )}
      {MARKS.map(({ title, glyph, colour }) => (
        <span key={title} class="cs-dim">
          <span style={{ color: `var(${colour})` }}>{glyph}</span> {title}
        </span>
      ))}
      <select
        aria-label="Time to show"
        title="Drag over a chart to zoom, and double-click to go back"
        value={Array.isArray(window) ? "zoomed" : String(window ?? 0)}
        onChange={(event) => onZoom(Number(event.currentTarget.value) || null)}
      >
        {Object.entries(LAST).map(([seconds, title]) => (
          <option key={seconds} value={seconds}>
            {title}
          </option>
        ))}
        {Array.isArray(window) && <option value="zoomed">{window.map(clock).join(" to ")}</option>}
      </select>
    </div>
  );
  return (
    <Section title="Charts" tools={tools}>
      {measures.length === 0 && <Hint>{given ? "Nothing has run in this time." : "Loading…"}</Hint>}
      <div class="cs-charts">
        {measures.map((measure) => (
          <Chart
            key={measure.name}
            {...{ measure, points, events, cursor, cursorKey, setCursor, onZoom }}
          />
        ))}
      </div>
    </Section>
  );
}

function Chart(props: {
  measure: Measure;
  points: Point[];
  events: EventRow[];
  cursor: number | null;
  cursorKey: string;
  setCursor: (index: number | null) => void;
  onZoom: (window: Window) => void;
}) {
  const { measure, points, cursorKey } = props;
  const box = useRef<HTMLDivElement>(null);
  const plot = useRef<uPlot>(null);
  const latest = useRef(props);
  latest.current = props;
  const curves = useMemo(() => curvesOf(points, measure), [points]);
  const shape = curves.map(({ kind, rank }) => rank ?? kind).join();

  useLayoutEffect(() => {
    const element = box.current;
    if (!element) return;
    const made = (plot.current = makePlot({
      ...{ element, measure, curves, cursorKey },
      events: () => latest.current.events,
      onCursor: (index) => latest.current.setCursor(index),
      onZoom: (window) => latest.current.onZoom(window),
    }));
    const size = new ResizeObserver(() => {
      if (element.clientWidth) made.setSize({ width: element.clientWidth, height: HEIGHT });
    });
    size.observe(element);
    return () => {
      size.disconnect();
      made.destroy();
    };
  }, [shape]);
  useLayoutEffect(() => {
    plot.current?.setData([points.map(({ time }) => time), ...curves.map(({ values }) => values)]);
  }, [curves, props.events]);
  useEffect(() => {
    const theme = new MutationObserver(() => plot.current?.redraw(false));
    theme.observe(document.body, { attributeFilter: ["data-jp-theme-name", "class"] });
    return () => theme.disconnect();
  }, []);

  const many = curves[0]?.kind === "high";
  const index = props.cursor ?? points.findLastIndex((point) => mentions(point, measure));
  const reading = ({ values }: Curve) => {
    const value = values[index];
    return typeof value === "number"
      ? measure.format(value)
      : points[index]?.not_finite.includes(measure.name)
        ? "not finite"
        : "–";
  };
  return (
    <figure class="cs-chart" data-chart={measure.title} data-points={points.length}>
      <h3>{measure.title}</h3>
      <div ref={box} style={{ height: `${HEIGHT}px` }} />
      <figcaption>
        {curves.map(
          (curve, position) =>
            curve.kind !== "high" && (
              <span
                key={curve.rank ?? curve.kind}
                title={curve.kind === "rank" ? `Rank ${curve.rank}` : ""}
              >
                <i
                  class={`cs-${curve.kind}`}
                  style={{ background: colourOf(curve, position, many) }}
                />
                <span class="cs-dim">
                  {curve.kind === "low"
                    ? "10–90%"
                    : curve.kind === "median"
                      ? "median"
                      : `[${curve.rank}]`}
                </span>{" "}
                {reading(curve)}
                {curve.kind === "low" && curves[0] && ` to ${reading(curves[0])}`}
              </span>
            ),
        )}
      </figcaption>
    </figure>
  );
}
