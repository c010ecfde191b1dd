import { useEffect, useId, useState } from "preact/hooks";
import { useStore, type DashboardRequest } from "../context";
import type { Overview, Target } from "../protocol";
import { Hint, IconButton, Note } from "./basics";
import { Charts } from "./Charts";
import { Compare } from "./Compare";
import { Alerts, useControls } from "./controls";
import { Events } from "./Events";
import { Checkpoint, JobNotes, JobState, JobTools, Progress, Values } from "./Job";
import { titleOf, useChosenJob } from "./Jobs";
import { LogView, type LogFilter } from "./LogView";
import { Nodes } from "./Nodes";
import { Profile, useProfiles } from "./Profile";
import { RankMap } from "./RankMap";
import { RunForm, type RunRequest } from "./RunForm";
import { Services } from "./Services";
import { Status } from "./Status";

const VIEWS = ["Training", "Compare", "Profile", "Nodes"] as const;
const CELLS = 0; // the job number of cells that are no job
const TURNS: Record<string, number> = { ArrowRight: 1, ArrowLeft: VIEWS.length - 1 };

type View = (typeof VIEWS)[number];

export interface Subject {
  session: Target;
  job: number | null;
}

/** It follows `first`, and then the detail of each `show` event on `requests`. */
export function Dashboard(props: {
  subject: Subject;
  first?: DashboardRequest;
  requests?: EventTarget;
}) {
  const { session } = props.subject;
  const store = useStore();
  const controls = useControls();
  const profiles = useProfiles();
  const id = useId();
  const [chosen, choose] = useChosenJob(props.subject.job);
  const [view, setView] = useState<View>("Training");
  const [filter, setFilter] = useState<LogFilter>({ ranks: "", node: "", search: "" });
  const [run, setRun] = useState<RunRequest | null>(null);
  const { overview, nodes, events } = store.session;
  const job = overview?.job;

  function show({ view = "Training", job, node }: DashboardRequest) {
    setView(view);
    if (job !== undefined) choose(job);
    if (node) setFilter({ ranks: "", node, search: "" });
    if (view === "Profile" && job) void store.whenConnected().then(() => profiles.record(job));
  }

  useEffect(() => store.updateSubscription({ session, job: chosen }), [chosen]);
  useEffect(() => {
    const listener = (event: Event) => show((event as CustomEvent<DashboardRequest>).detail);
    props.requests?.addEventListener("show", listener);
    return () => props.requests?.removeEventListener("show", listener);
  });
  useEffect(() => props.first && show(props.first), []);

  function closeForm(started?: number) {
    setRun(null);
    if (started) choose(started);
  }

  return (
    <div class="cs-dashboard">
      <Alerts controls={controls} />
      {!overview && !store.session.unavailable && <Hint>Loading session {session.name}…</Hint>}
      {overview && (
        <div class={store.staleFor ? "cs-frame cs-stale" : "cs-frame"}>
          <header class="cs-heading">
            <JobPicker overview={overview} choose={choose} />
            {job && <JobState job={job} />}
            {job && <Progress job={job} />}
            <Values values={job?.values ?? []} />
            <div class="cs-tools">
              {job && (
                <JobTools {...{ job, controls }} onRunAgain={() => setRun({ like: job.id })} />
              )}
            </div>
          </header>
          <div class="cs-notes">
            {overview.trouble && (
              <Note level={overview.trouble.level}>{overview.trouble.sentence}</Note>
            )}
            {job && <JobNotes job={job} />}
            {run && <RunForm session={session} request={run} onClose={closeForm} />}
          </div>
          <div class="cs-bar">
            <ViewTabs {...{ id, view, setView }} />
            <h1>{session.name}</h1>
            <Status overview={overview} />
            <IconButton
              icon="power"
              label={`Stop session ${session.name}`}
              danger
              disabled={controls.disabled}
              onClick={() => controls.act("stop")}
            />
          </div>
          <div class="cs-view" role="tabpanel" aria-labelledby={`${id}-${view}`}>
            {view === "Training" && (
              <>
                <Charts key={job?.id} job={job?.id ?? CELLS} />
                <LogView job={job?.id ?? CELLS} filter={filter} onFilter={setFilter} />
              </>
            )}
            {view === "Compare" && <Compare />}
            {view === "Profile" &&
              (job ? <Profile {...{ job, profiles }} /> : <Hint>No job.</Hint>)}
            {view === "Nodes" && (
              <div class="cs-cluster">
                <div>
                  <Services services={overview.services} />
                  <RankMap ranks={overview.ranks} />
                  {job && <Checkpoint job={job} />}
                </div>
                <Nodes
                  {...{ nodes, controls }}
                  wanted={overview.wanted_nodes}
                  first={8}
                  showLogs={(node, job) => show({ node, job })}
                />
                <Events events={events} />
              </div>
            )}
          </div>
        </div>
      )}
    </div>
  );
}

function JobPicker({ overview, choose }: { overview: Overview; choose(job: number): void }) {
  const { jobs } = useStore().session;
  const { job } = overview;
  return (
    <select
      aria-label="Job to show"
      disabled={jobs.length === 0}
      value={job?.id ?? CELLS}
      onChange={(event) => choose(Number(event.currentTarget.value))}
    >
      {jobs.toReversed().map((each) => (
        <option key={each.id} value={each.id}>
          Job {each.id}: {titleOf(each)}
        </option>
      ))}
      {(overview.has_cells || !job) && (
        <option value={CELLS}>
          {overview.services.length
            ? "Outside jobs"
            : overview.has_cells || jobs.length
              ? "Cells"
              : "No job yet"}
        </option>
      )}
    </select>
  );
}

function ViewTabs({ id, view, setView }: { id: string; view: View; setView(view: View): void }) {
  function onKeyDown(event: KeyboardEvent & { currentTarget: HTMLElement }) {
    const turn = TURNS[event.key];
    if (!turn) return;
    event.preventDefault();
    const next = (VIEWS.indexOf(view) + turn) % VIEWS.length;
    setView(VIEWS[next] ?? view);
    event.currentTarget.querySelectorAll("button")[next]?.focus();
  }

  return (
    <div role="tablist" aria-label="Views" onKeyDown={onKeyDown}>
      {VIEWS.map((each) => (
        <button
          key={each}
          id={`${id}-${each}`}
          type="button"
          role="tab"
          aria-selected={each === view}
          tabIndex={each === view ? 0 : -1}
          onClick={() => setView(each)}
        >
          {each}
        </button>
      ))}
    </div>
  );
}
