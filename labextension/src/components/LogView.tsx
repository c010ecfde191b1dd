import Anser from "anser";
import { Component } from "preact";
import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { useStore } from "../context";
import { clock, whole } from "../format";
import type { LogRow, Logs, LogsSubscription } from "../protocol";
import { Hint, Note, Section } from "./basics";
import { WithLinks } from "./Traceback";

const TYPING_MS = 200;

export type LogFilter = Omit<LogsSubscription, "job">;

interface Props {
  job: number;
  filter: LogFilter;
  onFilter: (filter: LogFilter) => void;
}

export function LogView({ job, filter, onFilter }: Props) {
  const store = useStore();
  const { logs, events } = store.session;
  const nodes = [...store.session.nodes, ...events].flatMap(({ node }) => node ?? []);
  const scroller = useRef<HTMLDivElement>(null);
  // While the user reads further up, the rows stay as they were.
  const [frozen, freeze] = useState<Logs | null>(null);
  const shown = frozen ?? logs;

  const lastTop = useRef(0);

  useEffect(() => {
    const subscribe = () => store.updateSubscription({ logs: { job, ...filter } });
    const wait = setTimeout(subscribe, store.subscription.logs?.job === job ? TYPING_MS : 0);
    return () => clearTimeout(wait);
  }, [job, filter]);
  useEffect(() => freeze(null), [job]);
  useEffect(() => () => store.updateSubscription({ logs: null }), []);
  useLayoutEffect(() => {
    const box = scroller.current;
    if (frozen || !box) return;
    const follow = () => {
      box.scrollTo({ top: box.scrollHeight });
      lastTop.current = box.scrollTop;
    };
    const size = new ResizeObserver(follow);
    size.observe(box);
    follow();
    return () => size.disconnect();
  }, [shown, frozen]);

  function onScroll({ currentTarget: box }: { currentTarget: HTMLElement }) {
    const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
    const moved = box.scrollTop - lastTop.current;
    if (atEnd ? moved > 0 : moved < 0) freeze(atEnd ? null : (shown ?? null));
    lastTop.current = box.scrollTop;
  }

  const bound = (name: keyof LogFilter) => ({
    value: filter[name],
    onInput: (event: { currentTarget: { value: string } }) => {
      freeze(null);
      onFilter({ ...filter, [name]: event.currentTarget.value });
    },
  });
  const filtered = Object.values(filter).some(Boolean);
  const tools = (
    <div class="cs-filters">
      {shown && <span class="cs-dim cs-count">{countOf(shown, filtered)}</span>}
      <input {...bound("search")} type="search" aria-label="Search the logs" placeholder="Search" />
      <input {...bound("ranks")} aria-label="Ranks to show" placeholder="Ranks: 0,2-3" size={11} />
      <select {...bound("node")} aria-label="Node to show">
        <option value="">All nodes</option>
        {[...new Set([...nodes, filter.node])].filter(Boolean).map((node) => (
          <option key={node}>{node}</option>
        ))}
      </select>
      <label>
        <input
          type="checkbox"
          checked={!frozen}
          onChange={(event) => freeze(event.currentTarget.checked ? null : (logs ?? null))}
        />
        Follow
      </label>
    </div>
  );
  return (
    <Section title="Logs" tools={tools}>
      {shown?.problem && <Note level="warning">{shown.problem}</Note>}
      <div
        ref={scroller}
        class="cs-log"
        role="log"
        aria-live="off"
        tabIndex={0}
        onScroll={onScroll}
      >
        {!shown && <Hint>Loading…</Hint>}
        {shown?.rows.length === 0 && (
          <Hint>{filtered ? "No line matches." : "No output yet."}</Hint>
        )}
        {shown?.rows.map((row) => (
          <Row key={row.id} row={row} />
        ))}
        {shown?.unfinished.map((row) => (
          <Row key={`unfinished ${row.id}`} row={row} />
        ))}
      </div>
    </Section>
  );
}

function countOf({ rows, lines, has_more }: Logs, filtered: boolean): string {
  const inView = rows.reduce((sum, row) => sum + row.lines, 0);
  const what = `${filtered ? "matching " : ""}line${lines === 1 ? "" : "s"}`;
  if (inView >= lines && !has_more) return filtered && lines ? `${whole(lines)} ${what}` : "";
  return `The last ${whole(inView)} of ${has_more ? "at least " : ""}${whole(lines)} ${what}`;
}

class Row extends Component<{ row: LogRow }> {
  shouldComponentUpdate({ row }: { row: LogRow }) {
    return row !== this.props.row;
  }

  render() {
    const { time, stream, ranks, node, repeats, text } = this.props.row;
    return (
      <div class={`cs-${stream}`}>
        <time>{clock(time)}</time>
        <b title={node}>{ranks && `[${ranks}]`}</b>
        <span>
          {coloured(text)}
          {repeats > 1 && <mark title={`Repeated ${repeats} times`}>×{repeats}</mark>}
        </span>
      </div>
    );
  }
}

function coloured(text: string) {
  if (!text.includes("\x1b")) return <WithLinks text={text} />;
  return Anser.ansiToJson(text, { remove_empty: true }).map(({ content, fg, bg, decorations }) => (
    <span
      style={{
        // Mixed with the theme's own, so that any colour reads on either background.
        color: fg && `color-mix(in srgb, rgb(${fg}) 70%, currentColor)`,
        background: bg && `rgba(${bg}, 0.3)`,
        fontWeight: decorations.includes("bold") ? "bold" : "",
      }}
    >
      {content}
    </span>
  ));
}
