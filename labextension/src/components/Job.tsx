import { hasEnded } from "../confirmations";
import { duration, figure } from "../format";
import type { JobSummary, Point } from "../protocol";
import { isReported, measuresOf, mentions } from "../series";
import { Hint, IconButton, Section, StateWord } from "./basics";
import type { Controls } from "./controls";

export function Job(props: { job: JobSummary | null; points?: Point[]; controls: Controls }) {
  const { job, controls } = props;
  if (!job) {
    return (
      <Section title="Job">
        <Hint>
          {controls.disabled ? (
            "None."
          ) : (
            <>
              None yet. In a notebook, try <code>%cluster run train.py</code>.
            </>
          )}
        </Hint>
      </Section>
    );
  }
  const over = hasEnded(job.state);
  const turn = job.pause_wanted ? "resume" : "pause";
  const tools = !over && (
    <>
      {job.elastic && (
        <IconButton
          icon={turn}
          label={`${job.pause_wanted ? "Resume" : "Pause"} job ${job.id}`}
          disabled={controls.disabled}
          onClick={() => controls.act(turn, job.id)}
        />
      )}
      <IconButton
        icon="stop"
        label={`Cancel job ${job.id}`}
        danger
        disabled={controls.disabled}
        onClick={() => controls.act("cancel", job.id)}
      />
    </>
  );
  return (
    <Section title={`Job ${job.id}`} tools={tools}>
      <p class="cs-line">
        <strong class="cs-name" title={job.name}>
          {job.name}
        </strong>
        <StateWord state={job.state} />
      </p>
      {job.state === "pending" && job.reason && <Hint>{job.reason}</Hint>}
      <Progress job={job} />
      {props.points && <Sparkline points={props.points.filter((point) => point.job === job.id)} />}
      {job.checkpoint_step !== null && (
        <Hint>
          Checkpoint of step {job.checkpoint_step.toLocaleString("en")}
          {job.checkpoint_age !== null && `, ${duration(job.checkpoint_age)} ago`}
        </Hint>
      )}
      {job.earlier && <Hint>Earlier: {job.earlier}</Hint>}
      {job.evidence && (
        <details>
          <summary>Evidence</summary>
          <pre tabIndex={0}>{job.evidence}</pre>
        </details>
      )}
    </Section>
  );
}

function Progress({ job }: { job: JobSummary }) {
  if (job.step === null) return null;
  const total = job.total_steps;
  const done = total && job.elastic ? job.step + 1 : job.step; // the loop counts from 0
  return (
    <>
      <p class="cs-facts cs-apart">
        <span>
          Step {done.toLocaleString("en")}
          {total && <span class="cs-dim"> of {total.toLocaleString("en")}</span>}
        </span>
        {job.seconds_left !== null && (
          <span class="cs-dim">{duration(job.seconds_left)} to go</span>
        )}
      </p>
      {total && <progress value={done} max={total} aria-label="Progress" />}
    </>
  );
}

function Sparkline({ points }: { points: Point[] }) {
  const measure = measuresOf(points).find(isReported);
  const found = points.flatMap(({ time, spreads }) => {
    const value = measure && spreads[measure.name]?.median;
    return value === undefined ? [] : [{ time, value }];
  });
  const [first, last] = [found[0], found.at(-1)];
  if (!measure || !first || !last) return null;
  const latest = points.findLast((point) => mentions(point, measure));
  const isFinite = !latest?.not_finite.includes(measure.name);
  const values = found.map(({ value }) => value);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const corners = found.map(({ time, value }) => [
    (100 * (time - first.time)) / (last.time - first.time || 1),
    high === low ? 50 : (100 * (high - value)) / (high - low),
  ]);
  return (
    <p class="cs-line cs-spark">
      <span>
        <span class="cs-dim">{measure.title}</span> {isFinite ? figure(last.value) : "not finite"}
      </span>
      <svg
        viewBox="0 -5 100 110"
        preserveAspectRatio="none"
        role="img"
        aria-label={`${measure.title} so far`}
      >
        <polyline points={corners.join(" ")} />
      </svg>
    </p>
  );
}
