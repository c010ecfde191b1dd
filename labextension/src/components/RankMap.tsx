import { useMemo, useState } from "preact/hooks";
import { bytes, pace, percent, who } from "../format";
import type { Overview } from "../protocol";
import { Hint, Section, toneOf } from "./basics";

type Rank = Overview["ranks"][number];

interface Scale {
  title: string;
  column: 3 | 4 | 5 | 6;
  format: (value: number) => string;
  /** The least that the strongest colour stands for, or 0 where there is no natural range. */
  top: number;
}

const SCALES: Scale[] = [
  { title: "GPU", column: 4, format: percent, top: 100 },
  { title: "CPU", column: 3, format: percent, top: 100 },
  { title: "Memory", column: 5, format: (megabytes) => bytes(megabytes * 1e6), top: 0 },
  { title: "Step time", column: 6, format: (milliseconds) => pace(milliseconds / 1000), top: 0 },
];
const MARKS: Record<string, string> = {
  failed: "✕",
  silent: "?",
  regrouping: "↻",
  starting: "…",
  paused: "‖",
  hung: "!",
  breakpoint: "●",
};
const NUMBERED = 32; // with more ranks, tiles are small
const STEPS: Record<string, number> = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 };

export function RankMap({ ranks }: { ranks: Rank[] }) {
  const [title, setTitle] = useState("State");
  const [chosen, choose] = useState<number | null>(null); // by its position on the map
  const scale = SCALES.find((each) => each.title === title);
  const values = scale ? ranks.flatMap((rank) => rank[scale.column] ?? []) : [];
  const top = Math.max(scale?.top ?? 0, ...values);
  // Without a natural range the colours show differences, over at least a quarter of the top value.
  const bottom = scale?.top ? 0 : Math.min(0.75 * top, ...values);
  const byNode = useMemo(() => groupByNode(ranks), [ranks]);
  const inOrder = [...byNode.values()].flat();
  const positions = new Map(inOrder.map((rank, position) => [rank, position]));
  const shown = inOrder[chosen ?? -1] ?? ranks.find((r) => toneOf(r[2]) === "bad");

  function onKeyDown(event: KeyboardEvent) {
    const step = STEPS[event.key];
    if (!step) return;
    event.preventDefault();
    const next = (chosen ?? -1) + step;
    if (inOrder[next]) choose(next);
  }

  function tile(rank: Rank) {
    const [number, , state, , , , , role] = rank;
    const position = positions.get(rank) ?? 0;
    const value = scale && toneOf(state) !== "bad" ? rank[scale.column] : undefined;
    const share = typeof value === "number" ? (value - bottom) / (top - bottom || 1) : 0;
    const paint = value === undefined ? toneOf(state) : value === null ? "unknown" : "heat";
    return (
      <span
        key={position}
        class={`cs-tile cs-${paint}${share > 0.6 ? " cs-hot" : ""}${position === chosen ? " cs-chosen" : ""}`}
        style={{ "--cs-share": `${Math.round(22 + 78 * share)}%` }}
        data-rank={number}
        data-role={role || undefined}
        data-state={state}
        onPointerEnter={() => choose(position)}
      >
        {MARKS[state] ?? (ranks.length <= NUMBERED ? role || number : "")}
      </span>
    );
  }

  const picker = (
    <select
      aria-label="Colour ranks by"
      value={title}
      onChange={(e) => setTitle(e.currentTarget.value)}
    >
      {["State", ...SCALES.map((each) => each.title)].map((each) => (
        <option key={each}>{each}</option>
      ))}
    </select>
  );
  return (
    <Section title="Ranks" tools={ranks.length > 0 && picker}>
      {ranks.length === 0 ? (
        <Hint>None is running.</Hint>
      ) : (
        <>
          <div
            class={ranks.length > NUMBERED ? "cs-map cs-dense" : "cs-map"}
            role="group"
            aria-label="Ranks by node. Arrow keys choose one."
            tabIndex={0}
            onKeyDown={onKeyDown}
            onPointerLeave={() => choose(null)}
          >
            {[...byNode].map(([node, own]) => (
              <div key={node} class="cs-host" title={node}>
                <div>{own.map(tile)}</div>
                <small>{node}</small>
              </div>
            ))}
          </div>
          <p class="cs-hint cs-reading" aria-live={chosen === null ? "off" : "polite"}>
            {shown ? describe(shown) : scale ? legend(scale, values) : tally(ranks)}
          </p>
        </>
      )}
    </Section>
  );
}

function groupByNode(ranks: Rank[]): Map<string, Rank[]> {
  const groups = new Map<string, Rank[]>();
  for (const rank of ranks) groups.set(rank[1], [...(groups.get(rank[1]) ?? []), rank]);
  return groups;
}

function describe(rank: Rank): string {
  const loads = SCALES.flatMap(({ title, column, format }) => {
    const value = rank[column];
    return value === null ? [] : `${title} ${format(value)}`;
  });
  return [`${who(rank[0], rank[7])} on ${rank[1]}: ${rank[2]}`, ...loads].join(" · ");
}

function legend({ title, format }: Scale, values: number[]): string {
  if (values.length === 0) return `${title} is not known for any rank.`;
  return `${title} from ${format(Math.min(...values))} to ${format(Math.max(...values))}`;
}

function tally(ranks: Rank[]): string {
  const states = [...new Set(ranks.map((rank) => rank[2]))];
  const count = (state: string) => ranks.filter((rank) => rank[2] === state).length;
  return states.map((s) => `${count(s)} ${s === "breakpoint" ? "at a breakpoint" : s}`).join(", ");
}
