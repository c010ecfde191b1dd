/** The parts that show one job, in the panel and in the dashboard. */
import { hasEnded } from "../confirmations";
import { duration, whole } from "../format";
import type { Curve, JobRow, JobSummary } from "../protocol";
import { isReported, measureOf } from "../series";
import { Hint, IconButton, StateWord } from "./basics";
import type { Controls } from "./controls";
import { Debugger } from "./Debugger";
import { WithLinks } from "./Traceback";

const VALUES = 6;

export function JobState({ job }: { job: JobRow | JobSummary }) {
  if ("breakpoints" in job && job.breakpoints.length) return <StateWord state="breakpoint" />;
  if (job.queue_position === null) return <StateWord state={job.state} />;
  return <span class="cs-state cs-quiet">queued, no. {job.queue_position}</span>;
}

export function JobTools(props: {
  job: JobSummary;
  controls: Controls;
  onRunAgain(): void;
  onProfile?(): void;
}) {
  const { job, controls } = props;
  const isHeld = job.pause_wanted || job.breakpoints.length > 0;
  const turn = isHeld ? "resume" : "pause";
  const isOver = hasEnded(job.state);
  return (
    <>
      {!isOver && (job.elastic || isHeld) && (
        <IconButton
          icon={turn}
          label={`${isHeld ? "Resume" : "Pause"} job ${job.id}`}
          disabled={controls.disabled}
          onClick={() => controls.act(turn, job.id)}
        />
      )}
      {job.state === "running" && props.onProfile && (
        <IconButton
          icon="profile"
          label={`Profile job ${job.id}`}
          disabled={controls.disabled}
          onClick={props.onProfile}
        />
      )}
      <IconButton
        icon="restart"
        label={`Run job ${job.id} again`}
        disabled={controls.disabled}
        onClick={props.onRunAgain}
      />
      {!isOver && (
        <IconButton
          icon="stop"
          label={`Cancel job ${job.id}`}
          danger
          disabled={controls.disabled}
          onClick={() => controls.act("cancel", job.id)}
        />
      )}
    </>
  );
}

/** The step is the one that `status`, the events and the history have. */
export function Progress({ job }: { job: JobSummary }) {
  if (job.step === null) return null;
  const { step, total_steps: total } = job;
  const isLast = job.state === "succeeded";
  return (
    <div class="cs-progress">
      <p class="cs-facts cs-apart">
        <span>
          Step {whole(step)}
          <span class="cs-dim">{isLast ? ", the last" : total ? ` of ${whole(total)}` : ""}</span>
        </span>
        {job.seconds_left !== null && (
          <span class="cs-dim">{duration(job.seconds_left)} to go</span>
        )}
      </p>
      {total && <progress value={isLast ? total : step} max={total} aria-label="Progress" />}
    </div>
  );
}

/** The latest that were reported. */
export function Values({ values }: { values: JobRow["values"] }) {
  if (values.length === 0) return null;
  return (
    <p class="cs-facts cs-values">
      {values.slice(0, VALUES).map(([name, text]) => (
        <span key={name}>
          <span class="cs-dim">{name}</span> <strong>{text}</strong>
        </span>
      ))}
    </p>
  );
}

/** What it waits for, what has gone wrong, and where it is stopped. */
export function JobNotes({ job }: { job: JobSummary }) {
  return (
    <>
      {job.state === "pending" && job.reason && <Hint>{job.reason}</Hint>}
      {job.breakpoints.length > 0 && <Debugger key={`${job.id} ${job.attempt}`} job={job} />}
      {job.earlier && <Hint>Earlier: {job.earlier}</Hint>}
      {job.evidence && (
        <details key={job.id} open={job.state === "failed" || undefined}>
          <summary>Evidence</summary>
          <pre tabIndex={0}>
            <WithLinks text={job.evidence} short />
          </pre>
        </details>
      )}
    </>
  );
}

export function Checkpoint({ job }: { job: JobSummary }) {
  if (job.checkpoint_step === null) return null;
  return (
    <Hint>
      Checkpoint of step {whole(job.checkpoint_step)}
      {job.checkpoint_age !== null && `, ${duration(job.checkpoint_age)} ago`}
    </Hint>
  );
}

export function Sparkline({ curve }: { curve: Curve }) {
  let count = 0;
  const found = curve.points.flatMap(({ readings, mean }) => {
    count += readings;
    return mean === null ? [] : { count, mean };
  });
  const first = found[0]?.count;
  if (!isReported(curve.name) || !first) return null;
  const means = found.map(({ mean }) => mean);
  const [low, high] = [Math.min(...means), Math.max(...means)];
  const corners = found.map((point) => [
    (100 * (point.count - first)) / (count - first || 1),
    high === low ? 50 : 100 * ((high - point.mean) / (high - low)),
  ]);
  const label = `${measureOf(curve.name, []).title} so far`;
  return (
    <svg
      class="cs-spark"
      viewBox="0 -5 100 110"
      preserveAspectRatio="none"
      role="img"
      aria-label={label}
    >
      <title>{label}</title>
      <polyline points={corners.join(" ")} />
    </svg>
  );
}
