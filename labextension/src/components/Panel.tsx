import { useEffect, useRef, useState } from "preact/hooks";
import type { JobSummary, Listing, Overview, Target } from "../protocol";
import { useStore, useViewContext } from "../context";
import { Hint, IconButton, Note, Section } from "./basics";
import { Alerts, useControls, type Controls } from "./controls";
import { Events } from "./Events";
import { Checkpoint, JobNotes, JobState, JobTools, Progress, Sparkline, Values } from "./Job";
import { JobList, titleOf, useChosenJob } from "./Jobs";
import { Nodes } from "./Nodes";
import { RankMap } from "./RankMap";
import { RunForm, type RunRequest } from "./RunForm";
import { Services } from "./Services";
import { StartForm } from "./StartForm";
import { Status } from "./Status";

const REMEMBERED = "clustersession:session";
const SPARKLINE_POINTS = 120;

export const attachingCell = ({ name }: Target) =>
  `%load_ext clustersession\ns = %cluster attach ${name}\ns`;

/** Commands open the forms by events on `formRequests`: `start`, and `run` with a RunRequest. */
export function Panel({ formRequests }: { formRequests: EventTarget }) {
  const store = useStore();
  const controls = useControls();
  const [name, setName] = useState(localStorage.getItem(REMEMBERED));
  const [formOpen, openForm] = useState<boolean | null>(null);
  const [run, setRun] = useState<RunRequest | null>(null);
  const seen = useRef(new Set<string>());
  const { listing } = store;
  const { overview } = store.session;
  const sessions = listing?.sessions ?? [];
  const listed = sessions.find(({ session }) => session.name === name);
  const session = (listed ?? sessions.find(({ live }) => live))?.session ?? null;
  const isLive = sessions.some((each) => each.live && each.session === session);

  useEffect(() => {
    store.updateSubscription({ listing: true, session });
    if (session && !name) setName(session.name); // so that it stays in view when it ends
  }, [session?.id]);
  useEffect(() => {
    // An ended session stays in view, to say why, until a new one starts.
    const fresh = sessions.find(({ session, live }) => live && !seen.current.has(session.id));
    if (fresh && listed && !listed.live) setName(fresh.session.name);
    for (const { session } of sessions) seen.current.add(session.id);
  }, [listing]);
  useEffect(() => {
    const start = () => openForm(true);
    const run = (event: Event) => setRun((event as CustomEvent<RunRequest>).detail);
    formRequests.addEventListener("start", start);
    formRequests.addEventListener("run", run);
    return () => {
      formRequests.removeEventListener("start", start);
      formRequests.removeEventListener("run", run);
    };
  }, []);

  function choose(chosen: string) {
    localStorage.setItem(REMEMBERED, chosen);
    setName(chosen);
    openForm(null);
    controls.dismiss();
  }

  const showsForm = formOpen ?? (!session || (run !== null && !isLive));
  const adder = (
    <IconButton
      icon={showsForm ? "remove" : "add"}
      label={showsForm ? "Hide the form" : "New session"}
      disabled={!listing}
      onClick={() => openForm(!showsForm)}
    />
  );
  return (
    <div class="cs-panel">
      <Alerts controls={controls} />
      <div class={store.staleFor ? "cs-stale" : ""}>
        <Section title="Cluster sessions" tools={adder}>
          {!listing && <Hint>Connecting…</Hint>}
          {listing && sessions.length === 0 && <Hint>There is none yet. Start one here.</Hint>}
          {listing && sessions.length > 0 && (
            <Picker listing={listing} session={session} choose={choose} controls={controls} />
          )}
          {run && listing && !isLive && (
            <Hint>To run {run.script ?? "a job"}, first start a session.</Hint>
          )}
          {listing && (
            <div hidden={!showsForm}>
              <StartForm
                listing={listing}
                onSubmit={() => openForm(true)}
                onStarted={(s) => choose(s.name)}
              />
            </div>
          )}
          {session && (overview ? <Status overview={overview} /> : <Hint>Loading…</Hint>)}
          {overview?.trouble && !(showsForm && !isLive) && (
            <Note level={overview.trouble.level}>{overview.trouble.sentence}</Note>
          )}
        </Section>
        {listing && session && overview && (
          <Details
            key={session.id}
            {...{ listing, session, overview, controls, setRun }}
            run={isLive ? run : null}
          />
        )}
      </div>
    </div>
  );
}

function Picker(props: {
  listing: Listing;
  session: Target | null;
  choose: (name: string) => void;
  controls: Controls;
}) {
  const { store, host } = useViewContext();
  const { session, controls } = props;
  return (
    <div class="cs-line">
      <select
        class="cs-name"
        aria-label="Session"
        value={session?.name ?? ""}
        onChange={(event) => props.choose(event.currentTarget.value)}
      >
        {!session && <option value="">Ended sessions…</option>}
        {props.listing.sessions.map(({ session: { name }, live }) => (
          <option key={name} value={name}>
            {live ? name : `${name} (ended)`}
          </option>
        ))}
      </select>
      {session && (
        <>
          <IconButton
            icon="charts"
            label="Open the dashboard"
            onClick={() =>
              host.openDashboard?.(session, { job: store.subscription.job ?? undefined })
            }
          />
          <IconButton
            icon="cell"
            label="Insert a cell that attaches"
            onClick={() => host.insertCell?.(attachingCell(session))}
          />
          <IconButton
            icon="power"
            label={`Stop session ${session.name}`}
            danger
            disabled={controls.disabled}
            onClick={() => controls.act("stop")}
          />
        </>
      )}
    </div>
  );
}

function Details(props: {
  listing: Listing;
  session: Target;
  overview: Overview;
  controls: Controls;
  run: RunRequest | null;
  setRun(request: RunRequest | null): void;
}) {
  const { store, host } = useViewContext();
  const { session, overview, controls, run, setRun } = props;
  const { job } = overview;
  const { jobs } = store.session;
  const [chosen, choose] = useChosenJob();
  const opener = useRef<HTMLDivElement>(null);
  const shell = `${props.listing.program} shell --session ${session.name}`;

  useEffect(() => {
    const first = { points: SPARKLINE_POINTS, window: null, last: null, only: "" };
    store.updateSubscription({ job: chosen, curves: job && { jobs: [job.id], ...first } });
  }, [chosen, job?.id]);

  function closeForm(started?: number) {
    setRun(null);
    if (started) choose(started);
    opener.current?.querySelector<HTMLElement>("button:last-child")?.focus();
  }

  const tools = (
    <div ref={opener} class="cs-tools">
      {jobs.length > 1 && (
        <IconButton
          icon="compare"
          label="Compare jobs"
          onClick={() => host.openDashboard?.(session, { view: "Compare" })}
        />
      )}
      <IconButton
        icon="resume"
        label="Run a script"
        disabled={controls.disabled}
        onClick={() => setRun({})}
      />
    </div>
  );
  return (
    <>
      <Section title="Jobs" tools={tools}>
        {run && <RunForm session={session} request={run} onClose={closeForm} />}
        {!run && jobs.length === 0 && (
          <Hint>{controls.disabled ? "None." : "None yet. Run a script with ▷."}</Hint>
        )}
        {jobs.length > 1 && <JobList shown={job?.id} onChoose={choose} />}
      </Section>
      {job && (
        <JobCard {...{ session, job, controls }} onRunAgain={() => setRun({ like: job.id })} />
      )}
      <Services services={overview.services} />
      <RankMap ranks={overview.ranks} />
      <Nodes
        nodes={store.session.nodes}
        wanted={overview.wanted_nodes}
        controls={controls}
        first={8}
        showLogs={(node, job) => host.openDashboard?.(session, { node, job })}
        openTerminal={(node) => host.openTerminal?.(`${shell} ${node}`, node)}
      />
      <Events events={store.session.events} />
    </>
  );
}

function JobCard(props: {
  session: Target;
  job: JobSummary;
  controls: Controls;
  onRunAgain(): void;
}) {
  const { store, host } = useViewContext();
  const { session, job } = props;
  const curve = store.session.curves?.curves.find((each) => each.job === job.id);
  const profile = () => host.openDashboard?.(session, { view: "Profile", job: job.id });
  return (
    <Section title={`Job ${job.id}`} tools={<JobTools {...props} onProfile={profile} />}>
      <p class="cs-line">
        <span class="cs-name" title={titleOf(job)}>
          <strong>{job.name}</strong> <span class="cs-dim">{job.args}</span>
        </span>
        <JobState job={job} />
      </p>
      <Progress job={job} />
      <Values values={job.values} />
      {curve && <Sparkline curve={curve} />}
      <Checkpoint job={job} />
      <JobNotes job={job} />
    </Section>
  );
}
