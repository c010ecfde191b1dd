import { useEffect, useState } from "preact/hooks";
import { hasEnded } from "../confirmations";
import { useViewContext } from "../context";
import type { JobRow } from "../protocol";
import { JobState } from "./Job";

const QUEUED = 5;
const ENDED = 3;

export const titleOf = ({ name, args }: JobRow) => `${name} ${args}`.trim();

/**
 * The job that the user has chosen, or null to follow the one at work. A choice of one that has
 * ended lasts until another is submitted, unless the view was made for it.
 */
export function useChosenJob(own: number | null = null) {
  const { jobs } = useViewContext().store.session;
  const [chosen, choose] = useState(own);
  useEffect(() => {
    const job = jobs.find(({ id }) => id === chosen);
    if (own === null && job && job !== jobs.at(-1) && hasEnded(job.state)) choose(null);
  }, [jobs.length]);
  return [chosen, choose] as const;
}

/** Those that run, then the queue in its order, and then the latest that have ended. */
export function JobList(props: { shown?: number; onChoose(job: number): void }) {
  const { jobs, overview } = useViewContext().store.session;
  const [all, showAll] = useState(false);
  const queued = jobs.filter((job) => job.queue_position !== null);
  const ended = jobs.filter((job) => hasEnded(job.state)).reverse();
  const rows = [
    ...(overview?.running ?? []),
    ...queued.slice(0, all ? undefined : QUEUED),
    ...ended.slice(0, all ? undefined : ENDED),
  ];
  const unique = new Map(rows.map((job) => [job.id, job])); // The two lists can be a moment apart.
  return (
    <>
      <ol class="cs-jobs">
        {[...unique.values()].map((job) => (
          <li key={job.id} data-job={job.id}>
            <button
              type="button"
              class="cs-line"
              title={titleOf(job)}
              aria-current={job.id === props.shown}
              onClick={() => props.onChoose(job.id)}
            >
              <span class="cs-dim">{job.id}</span>
              <span class="cs-name">{job.name}</span>
              <JobState job={job} />
              {job.args && <small class="cs-dim">{job.args}</small>}
            </button>
          </li>
        ))}
      </ol>
      {(queued.length > QUEUED || ended.length > ENDED) && (
        <button type="button" class="cs-link" onClick={() => showAll(!all)}>
          {all ? "Show fewer" : `Show all ${jobs.length}`}
        </button>
      )}
    </>
  );
}
