import Anser from "anser";
import { Component } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { clock } from "../format";
import type { LogRow, Logs, LogsSubscription } from "../protocol";
import { Hint, Note, Section } from "./basics";

export type LogFilter = Omit<LogsSubscription, "job">;

interface Props {
  logs?: Logs;
  nodes: string[];
  filter: LogFilter;
  onFilter: (filter: LogFilter) => void;
}

export function LogView({ logs, nodes, filter, onFilter }: Props) {
  const scroller = useRef<HTMLDivElement>(null);
  // While the user reads further up, the rows stay as they were.
  const [frozen, freeze] = useState<Logs | null>(null);
  const shown = frozen ?? logs;

  const lastTop = useRef(0);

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
  const tools = (
    <div class="cs-filters">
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
  const filtered = Object.values(filter).some(Boolean);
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
  if (!text.includes("\x1b")) return text;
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
