import { useEffect, useRef, useState } from "preact/hooks";
import type { Listing, Overview, Target } from "../protocol";
import { useStore, useViewContext } from "../context";
import { Hint, IconButton, Section } from "./basics";
import { Alerts, useControls, type Controls } from "./controls";
import { Events } from "./Events";
import { Job } from "./Job";
import { Nodes } from "./Nodes";
import { RankMap } from "./RankMap";
import { Services } from "./Services";
import { StartForm } from "./StartForm";
import { Status } from "./Status";

const REMEMBERED = "clustersession:session";
const SPARKLINE_POINTS = 60;

export const attachingCell = ({ name }: Target) =>
  `%load_ext clustersession\ns = %cluster attach ${name}\ns`;

/** A command opens the form by an `open` event on `formRequests`. */
export function Panel({ formRequests }: { formRequests: EventTarget }) {
  const store = useStore();
  const controls = useControls();
  const [name, setName] = useState(localStorage.getItem(REMEMBERED));
  const [formOpen, openForm] = useState<boolean | null>(null);
  const seen = useRef(new Set<string>());
  const { listing } = store;
  const { overview } = store.session;
  const sessions = listing?.sessions ?? [];
  const listed = sessions.find(({ session }) => session.name === name);
  const session = (listed ?? sessions.find(({ live }) => live))?.session ?? null;
  const job = overview?.job?.id;

  useEffect(() => {
    const trends = job ? { job, points: SPARKLINE_POINTS, window: null, last: null } : null;
    store.updateSubscription({ listing: true, session, trends });
    if (session && !name) setName(session.name); // so that it stays in view when it ends
  }, [session?.id, job]);
  useEffect(() => {
    // An ended session stays in view, to say why, until a new one starts.
    const fresh = sessions.find(({ session, live }) => live && !seen.current.has(session.id));
    if (fresh && listed && !listed.live) setName(fresh.session.name);
    for (const { session } of sessions) seen.current.add(session.id);
  }, [listing]);
  useEffect(() => {
    const open = () => openForm(true);
    formRequests.addEventListener("open", open);
    return () => formRequests.removeEventListener("open", open);
  }, []);

  function choose(chosen: string) {
    localStorage.setItem(REMEMBERED, chosen);
    setName(chosen);
    openForm(null);
    controls.dismiss();
  }

  const showsForm = formOpen ?? !session;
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
          {listing && (
            <div hidden={!showsForm}>
              <StartForm listing={listing} onStarted={(s) => choose(s.name)} />
            </div>
          )}
          {session && (overview ? <Status overview={overview} /> : <Hint>Loading…</Hint>)}
        </Section>
        {listing && session && overview && (
          <Details listing={listing} session={session} overview={overview} controls={controls} />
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
  const { host } = useViewContext();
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
            onClick={() => host.openDashboard?.(session)}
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
}) {
  const { store, host } = useViewContext();
  const { session, overview, controls } = props;
  const shell = `${props.listing.program} shell --session ${session.name}`;
  return (
    <>
      <Job job={overview.job} points={store.session.points} controls={controls} />
      <Services services={overview.services} />
      <RankMap ranks={overview.ranks} />
      <Nodes
        nodes={store.session.nodes}
        wanted={overview.wanted_nodes}
        controls={controls}
        first={8}
        showLogs={(node) => host.openDashboard?.(session, node)}
        openTerminal={(node) => host.openTerminal?.(`${shell} ${node}`, node)}
      />
      <Events events={store.session.events} />
    </>
  );
}
