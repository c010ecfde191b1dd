import { useState } from "preact/hooks";
import { useViewContext } from "../context";
import { counted, figure, whole } from "../format";
import type { JobSummary, Outcome, ProfileResult } from "../protocol";
import { Hint, Note, Section } from "./basics";

const STEPS = "5";

export interface Profiles {
  of(job: number): Outcome | "pending" | undefined;
  record(job: number, steps?: string): Promise<void>;
}

/** Each job's latest profile. It is kept by the dashboard, so that it outlasts a change of view. */
export function useProfiles(): Profiles {
  const { store } = useViewContext();
  const [outcomes, setOutcomes] = useState<Record<number, Outcome | "pending">>({});
  return {
    of: (job) => outcomes[job],
    async record(job, steps = STEPS) {
      const { session } = store.subscription;
      if (!session || outcomes[job] === "pending") return;
      setOutcomes((before) => ({ ...before, [job]: "pending" }));
      const outcome = await store.request({ "@": "RecordProfile", session, job, steps });
      setOutcomes((before) => ({ ...before, [job]: outcome }));
    },
  };
}

export function Profile({ job, profiles }: { job: JobSummary; profiles: Profiles }) {
  const [steps, setSteps] = useState(STEPS);
  const outcome = profiles.of(job.id);

  function submit(event: Event) {
    event.preventDefault();
    void profiles.record(job.id, steps);
  }

  const tools = (
    <form class="cs-filters" onSubmit={submit}>
      <label>
        Steps
        <input
          size={4}
          inputMode="numeric"
          value={steps}
          onInput={(event) => setSteps(event.currentTarget.value)}
        />
      </label>
      <button type="submit" class="cs-primary" disabled={job.state !== "running"}>
        Record
      </button>
    </form>
  );
  return (
    <Section title="Profile" tools={tools}>
      {outcome === undefined && (
        <Hint>
          {job.state === "running"
            ? "Record torch.profiler on every rank for a few steps. The job goes on meanwhile."
            : `Only a running job can be profiled, and job ${job.id} is not running.`}
        </Hint>
      )}
      {outcome === "pending" && <p role="status">Recording job {job.id}'s next steps…</p>}
      {typeof outcome === "object" && outcome.error && <Note level="error">{outcome.error}</Note>}
      {typeof outcome === "object" && outcome.profile && <Result profile={outcome.profile} />}
    </Section>
  );
}

function Result({ profile }: { profile: ProfileResult }) {
  const { host } = useViewContext();
  const ranks = [...new Set(profile.rows.map(({ rank }) => rank))];
  const [chosen, choose] = useState<number | null>(null);
  const rank = ranks.find((each) => each === chosen) ?? ranks[0];
  return (
    <>
      <div class="cs-facts">
        <select
          aria-label="Rank to show"
          value={rank}
          onChange={(event) => choose(Number(event.currentTarget.value))}
        >
          {ranks.map((each) => (
            <option key={each} value={each}>
              Rank {each}
            </option>
          ))}
        </select>
        <span>{counted(profile.steps, "step")}</span>
        {host.traceAddress && (
          <a class="cs-link" href={host.traceAddress(profile.key)} download>
            Download the trace
          </a>
        )}
        <span class="cs-dim">
          It has all ranks, and opens in Perfetto: <code>{profile.trace}</code>
        </span>
      </div>
      <div class="cs-table" tabIndex={0}>
        <table>
          <thead>
            <tr>
              <th>Operation</th>
              <th>On</th>
              {["Calls", "Own ms", "Total ms"].map((title) => (
                <th key={title} class="cs-number">
                  {title}
                </th>
              ))}
              <th>Share</th>
            </tr>
          </thead>
          <tbody>
            {profile.rows
              .filter((row) => row.rank === rank)
              .map((row) => (
                <tr key={row.device + row.name}>
                  <td>
                    <code>{row.name}</code>
                  </td>
                  <td>{row.device}</td>
                  <td class="cs-number">{whole(row.calls)}</td>
                  <td class="cs-number">{row.self_ms.toFixed(2)}</td>
                  <td class="cs-number">{row.total_ms.toFixed(2)}</td>
                  <td class="cs-share" style={{ "--cs-share": `${row.percent}%` }}>
                    {figure(row.percent, 2)}%
                  </td>
                </tr>
              ))}
          </tbody>
        </table>
      </div>
    </>
  );
}
