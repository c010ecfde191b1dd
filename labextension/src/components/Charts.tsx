import { useEffect, useMemo, useState } from "preact/hooks";
import { useStore } from "../context";
import { clock, whole } from "../format";
import type { Curve, Curves, Mark, Point } from "../protocol";
import { byRank, isReported, measureOf, nearest, type Line, type Measure } from "../series";
import { Check, Hint, Section } from "./basics";
import { Plot, SignLegend, type Range } from "./Plot";

const POINTS = 400;
const LAG_SECONDS = 5;
const LAST = { 0: "Whole run", 60: "Last minute", 600: "Last 10 minutes", 3600: "Last hour" };

/** A start and an end, a number of latest seconds, or null for the whole run. */
type Window = Range | number | null;

/** One job's values and load, by rank. */
export function Charts({ job }: { job: number }) {
  const store = useStore();
  const [window, zoom] = useState<Window>(null);
  const [log, setLog] = useState(false);
  const [cursor, setCursor] = useState<number | null>(null);
  const cursorKey = useMemo(() => String(Math.random()), []); // ids repeat between views

  useEffect(() => {
    const [fixed, last] = typeof window === "number" ? [null, window] : [window, null];
    const curves = { jobs: [job], points: POINTS, window: fixed, last, only: null };
    store.updateSubscription({ curves });
  }, [job, window]);
  useEffect(() => () => store.updateSubscription({ curves: null }), []);

  const given = store.subscription.curves?.only === null ? store.session.curves : undefined;
  const curves = useMemo(() => inOrder(job, given), [job, given]);
  const marks = useMemo(() => given?.marks.filter((mark) => mark.job === job) ?? [], [job, given]);
  const points = useMemo(() => curves.flatMap((curve) => curve.points), [curves]);
  const range = useMemo(() => (Array.isArray(window) ? window : timesOf(points)), [points, window]);
  const at = cursor === null ? undefined : nearest(points, ({ time }) => time, cursor);
  const hidden = (given?.names.length ?? 0) - (given?.curves.length ?? 0);
  const nans = points.some((point) => point.not_finite) ? [{ kind: "nan" as const }] : [];

  const tools = (
    <div class="cs-filters">
      {at && (
        <span class="cs-at">
          {clock(at.time)}
          {at.step !== null && `, step ${whole(at.step)}`}
        </span>
      )}
      <SignLegend signs={[...marks, ...nans]} />
      <Check label="Log scale" checked={log} onChange={setLog} />
      <select
        aria-label="Time to show"
        title="Drag over a chart to zoom, and double-click to go back"
        value={Array.isArray(window) ? "zoomed" : String(window ?? 0)}
        onChange={(event) => zoom(Number(event.currentTarget.value) || null)}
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
      {curves.length === 0 && <Hint>{given ? "Nothing has run in this time." : "Loading…"}</Hint>}
      <div class="cs-charts">
        {curves.map((curve) => (
          <Chart
            key={curve.name}
            measure={measureOf(curve.name, given?.metrics ?? [])}
            log={log && isReported(curve.name)}
            {...{ curve, marks, range, cursor, cursorKey, setCursor, zoom }}
          />
        ))}
      </div>
      {hidden > 0 && <Hint>{whole(hidden)} more values have their charts under Compare.</Hint>}
    </Section>
  );
}

/** The user's values as they come, and then ours in the order of the metrics. */
function inOrder(job: number, given?: Curves): Curve[] {
  const place = ({ name }: Curve) => given?.metrics.findIndex((each) => each.name === name) ?? 0;
  const own = given?.curves.filter((curve) => curve.job === job && curve.points.length) ?? [];
  return own.sort((a, b) => place(a) - place(b));
}

function timesOf(points: Point[]): Range {
  const times = points.map(({ time }) => time);
  return [Math.min(...times), Math.max(...times)];
}

function Chart(props: {
  curve: Curve;
  measure: Measure;
  marks: Mark[];
  range: Range;
  log: boolean;
  cursor: number | null;
  cursorKey: string;
  setCursor: (time: number | null) => void;
  zoom: (window: Window) => void;
}) {
  const { curve, measure, marks, cursor } = props;
  const drawing = useMemo(() => byRank(curve, measure.steady, marks), [curve, marks]);
  const points = curve.points;
  const shown = cursor === null ? points.at(-1) : nearest(points, ({ time }) => time, cursor);
  const now = shown?.time ?? 0;
  // Some rank has always reported the latest step before the others.
  const isCurrent = cursor === null && !measure.steady;
  const since = isCurrent ? Math.min(now - LAG_SECONDS, points.at(-2)?.time ?? now) : now;

  function reading({ xs, ys }: Line) {
    if (shown?.not_finite && typeof ys[xs.indexOf(now)] !== "number") return "not finite";
    const value =
      ys[xs.findLastIndex((x, at) => x >= since && (isCurrent || x === now) && ys[at] !== null)];
    return typeof value === "number" ? measure.format(value) : "–";
  }

  const [high] = drawing.lines;
  return (
    <figure class="cs-chart" data-chart={measure.title} data-points={points.length}>
      <h3>{measure.title}</h3>
      <Plot
        {...{ drawing, measure }}
        axis="clock"
        range={props.range}
        log={props.log}
        cursorKey={props.cursorKey}
        onCursor={props.setCursor}
        onZoom={props.zoom}
      />
      <figcaption>
        {!high && <span>not finite</span>}
        {drawing.lines
          .filter(({ kind }) => kind !== "high")
          .map((line) => (
            <span key={line.label} title={line.kind === "rank" ? `Rank ${line.label}` : ""}>
              <i class={`cs-${line.kind}`} style={{ background: line.colour }} />
              <span class="cs-dim">{line.label}</span> {reading(line)}
              {line.kind === "low" && high && ` to ${reading(high)}`}
            </span>
          ))}
      </figcaption>
    </figure>
  );
}
