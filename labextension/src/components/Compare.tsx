import { useEffect, useMemo, useState } from "preact/hooks";
import { hasEnded } from "../confirmations";
import { useStore } from "../context";
import { duration, elapsed, whole } from "../format";
import type { JobRow } from "../protocol";
import { byJob, lookOf, measureOf, nearest, type Line, type Overlay } from "../series";
import { Check, Hint, Section } from "./basics";
import { JobState } from "./Job";
import { titleOf } from "./Jobs";
import { Plot, SignLegend, type Range } from "./Plot";

const POINTS = 500;
const AT_FIRST = 10;
const MOST = 40;

/** Chosen jobs' curves of one value, over each other. */
export function Compare() {
  const store = useStore();
  const { jobs, overview } = store.session;
  const [picked, pick] = useState<number[] | null>(null); // null is the latest, as they come
  const [only, setOnly] = useState("");
  const [overlay, setOverlay] = useState<Overlay>({ axis: "step", smoothing: 0 });
  const [log, setLog] = useState(false);
  const [zoomed, zoom] = useState<Range | null>(null);
  const [cursor, setCursor] = useState<number | null>(null);
  const [search, setSearch] = useState("");
  const begun = jobs.filter((job) => job.queue_position === null);
  const chosen = picked ?? begun.slice(-AT_FIRST).map(({ id }) => id);

  useEffect(() => {
    const curves = { jobs: chosen, points: POINTS, window: null, last: null, only };
    store.updateSubscription({ curves });
  }, [chosen.join(), only]);
  useEffect(() => () => store.updateSubscription({ curves: null }), []);

  const given = store.session.curves;
  const curves = given?.curves.filter(({ job }) => chosen.includes(job)) ?? [];
  const name = curves[0]?.name ?? only;
  const measure = measureOf(name, given?.metrics ?? []);
  const drawing = useMemo(() => {
    const runs = curves.map((curve) => ({ curve, began: jobs[curve.job - 1]?.began ?? null }));
    return byJob(runs, given?.marks ?? [], overlay);
  }, [given, overlay, chosen.join()]);
  const range = useMemo(() => zoomed ?? spanOf(drawing.lines), [drawing, zoomed]);
  const listed = begun.filter((job) => titleOf(job).toLowerCase().includes(search.toLowerCase()));

  function reading(job: number): string {
    const curve = curves.find((each) => each.job === job);
    const line = drawing.lines.find(({ label }) => label === String(job));
    if (!curve || !line) return "";
    if (cursor === null) {
      const latest = curve.points.at(-1);
      return latest?.not_finite ? "not finite" : measure.format(latest?.mean ?? NaN);
    }
    const slack = (range[1] - range[0]) / 50;
    if (cursor < (line.xs[0] ?? 0) - slack || cursor > (line.xs.at(-1) ?? 0) + slack) return "–";
    const value = line.ys[nearest([...line.xs.keys()], (at) => line.xs[at] ?? 0, cursor) ?? 0];
    return typeof value === "number" ? measure.format(value) : "–";
  }

  const tools = (
    <div class="cs-filters">
      <SignLegend signs={drawing.signs} />
      <select aria-label="Value" value={name} onChange={(e) => setOnly(e.currentTarget.value)}>
        {given?.names.map((each) => (
          <option key={each} value={each}>
            {measureOf(each, given.metrics).title}
          </option>
        ))}
      </select>
      <select
        aria-label="Horizontal axis"
        value={overlay.axis}
        onChange={(event) => {
          setOverlay({ ...overlay, axis: event.currentTarget.value as Overlay["axis"] });
          zoom(null);
        }}
      >
        <option value="step">By step</option>
        <option value="time">By time</option>
      </select>
      <label>
        Smoothing
        <input
          type="range"
          {...{ min: 0, max: 0.99, step: 0.01, value: overlay.smoothing }}
          onInput={(e) => setOverlay({ ...overlay, smoothing: e.currentTarget.valueAsNumber })}
        />
        <span aria-hidden="true">{overlay.smoothing.toFixed(2)}</span>
      </label>
      <Check label="Log scale" checked={log} onChange={setLog} />
      {zoomed && (
        <button type="button" class="cs-link" onClick={() => zoom(null)}>
          Whole runs
        </button>
      )}
    </div>
  );
  const at = overlay.axis === "step" ? `step ${whole(cursor ?? 0)}` : elapsed(cursor ?? 0);
  return (
    <div class="cs-compare">
      <Section title="Curves" tools={tools}>
        {curves.length ? (
          <figure class="cs-chart" data-chart={measure.title} data-lines={drawing.lines.length}>
            <Plot
              {...{ drawing, measure, range, log }}
              axis={overlay.axis}
              onCursor={setCursor}
              onZoom={zoom}
            />
          </figure>
        ) : (
          <Hint>{chosen.length ? "These jobs have no curves yet." : "Choose some jobs."}</Hint>
        )}
      </Section>
      <Section title="Jobs" tools={<Choices {...{ search, setSearch, listed, pick }} />}>
        <div class="cs-table">
          <table>
            <thead>
              <tr>
                <th>Job</th>
                <th>Arguments</th>
                <th>State</th>
                <th class="cs-number">Step</th>
                <th class="cs-number">Took</th>
                <th class="cs-number cs-steady">
                  {cursor === null ? `Latest ${measure.title}` : `At ${at}`}
                </th>
              </tr>
            </thead>
            <tbody>
              {listed.toReversed().map((row) => (
                <Row
                  key={row.id}
                  job={overview?.running.find(({ id }) => id === row.id) ?? row}
                  reading={reading(row.id)}
                  checked={chosen.includes(row.id)}
                  isFull={chosen.length >= MOST}
                  onCheck={(on) =>
                    pick(on ? [...chosen, row.id] : chosen.filter((id) => id !== row.id))
                  }
                />
              ))}
            </tbody>
          </table>
        </div>
      </Section>
    </div>
  );
}

function spanOf(lines: Line[]): Range {
  const ends = lines.flatMap(({ xs }) => [...xs.slice(0, 1), ...xs.slice(-1)]);
  return [Math.min(...ends), Math.max(...ends)];
}

function Choices(props: {
  search: string;
  setSearch(text: string): void;
  listed: JobRow[];
  pick(jobs: number[]): void;
}) {
  const all = props.listed.slice(-MOST).map(({ id }) => id);
  return (
    <div class="cs-filters">
      <input
        type="search"
        aria-label="Search the jobs"
        placeholder="Name or arguments"
        value={props.search}
        onInput={(event) => props.setSearch(event.currentTarget.value)}
      />
      <button type="button" class="cs-link" onClick={() => props.pick(all)}>
        {props.listed.length > MOST ? `The latest ${MOST}` : "All"}
      </button>
      <button type="button" class="cs-link" onClick={() => props.pick([])}>
        None
      </button>
    </div>
  );
}

function Row(props: {
  job: JobRow;
  reading: string;
  checked: boolean;
  isFull: boolean;
  onCheck(on: boolean): void;
}) {
  const { job, checked } = props;
  const { began, ended } = job;
  const { colour, dashed } = lookOf(job.id);
  return (
    <tr data-job={job.id}>
      <td>
        <label title={props.isFull ? `At most ${MOST} jobs can be compared.` : undefined}>
          <input
            type="checkbox"
            checked={checked}
            disabled={props.isFull && !checked}
            onChange={(event) => props.onCheck(event.currentTarget.checked)}
          />
          <i style={{ borderTop: `3px ${dashed ? "dotted" : "solid"} ${colour}` }} />
          <span class="cs-dim">{job.id}</span> {job.name}
        </label>
      </td>
      <td>
        <code>{job.args}</code>
      </td>
      <td>
        <JobState job={job} />
      </td>
      <td class="cs-number">{job.step === null ? "" : whole(job.step)}</td>
      <td class="cs-number">{hasEnded(job.state) && began && ended && duration(ended - began)}</td>
      <td class="cs-number">{props.reading}</td>
    </tr>
  );
}
