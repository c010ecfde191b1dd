import { useEffect, useRef, useState } from "preact/hooks";
import type { Target } from "../protocol";
import { useStore } from "../context";
import { Hint, IconButton } from "./basics";
import { Charts } from "./Charts";
import { Alerts, useControls } from "./controls";
import { Events } from "./Events";
import { Job } from "./Job";
import { LogView, type LogFilter } from "./LogView";
import { Nodes } from "./Nodes";
import type { Window } from "./plot";
import { RankMap } from "./RankMap";
import { Services } from "./Services";
import { Status } from "./Status";

const POINTS = 300;
const TYPING_MS = 200;

export interface Subject {
  session: Target;
  job: number | null;
}

/** A `logs` event on `requests`, with a node's name as its detail, shows that node's logs. */
export function Dashboard(props: { subject: Subject; node?: string; requests?: EventTarget }) {
  const { session, job } = props.subject;
  const store = useStore();
  const controls = useControls();
  const logBox = useRef<HTMLDivElement>(null);
  const [window, zoom] = useState<Window>(null);
  const [filter, setFilter] = useState<LogFilter>({
    ranks: "",
    node: props.node ?? "",
    search: "",
  });
  const { overview, nodes, events, points, metrics, logs } = store.session;

  function showLogs(node: string) {
    setFilter({ ranks: "", node, search: "" });
    logBox.current?.scrollIntoView({ block: "nearest" });
  }

  useEffect(() => {
    const [fixed, last] = typeof window === "number" ? [null, window] : [window, null];
    store.updateSubscription({
      session,
      job,
      trends: { job, points: POINTS, window: fixed, last },
    });
  }, [window]);
  useEffect(() => {
    const wait = setTimeout(
      () => store.updateSubscription({ logs: { job, ...filter } }),
      logs ? TYPING_MS : 0,
    );
    return () => clearTimeout(wait);
  }, [filter]);
  useEffect(() => {
    const listener = (event: Event) => showLogs((event as CustomEvent<string>).detail);
    props.requests?.addEventListener("logs", listener);
    return () => props.requests?.removeEventListener("logs", listener);
  }, []);

  return (
    <div class="cs-dashboard">
      <Alerts controls={controls} />
      {!overview && !store.session.unavailable && <Hint>Loading session {session.name}…</Hint>}
      {overview && (
        <div class={store.staleFor ? "cs-columns cs-stale" : "cs-columns"}>
          <header class="cs-heading">
            <h1>{session.name}</h1>
            <Status overview={overview} />
            <IconButton
              icon="power"
              label={`Stop session ${session.name}`}
              danger
              disabled={controls.disabled}
              onClick={() => controls.act("stop")}
            />
          </header>
          <div class="cs-side">
            <Job job={overview.job} controls={controls} />
            <Services services={overview.services} />
            <RankMap ranks={overview.ranks} />
            <Nodes {...{ nodes, controls, showLogs }} wanted={overview.wanted_nodes} first={4} />
            <Events events={events} />
          </div>
          <div class="cs-main">
            <Charts {...{ points, metrics, events, window }} onZoom={zoom} />
            <div ref={logBox} class="cs-log-box">
              <LogView
                {...{ logs, filter }}
                nodes={[...nodes, ...events].flatMap(({ node }) => node ?? [])}
                onFilter={setFilter}
              />
            </div>
          </div>
        </div>
      )}
    </div>
  );
}
