import { counted, duration } from "../format";
import type { Overview } from "../protocol";
import { Note, StateWord } from "./basics";

export function Status({ overview }: { overview: Overview }) {
  const { live_ranks: live, wanted_ranks: wanted, seconds_left: left, trouble, running } = overview;
  const atWork = wanted !== null && (live > 0 || running);
  const size = atWork
    ? `${live} of ${counted(wanted, "rank")} live`
    : counted(overview.wanted_nodes, "node");
  return (
    <div class="cs-status">
      <p class="cs-facts">
        <StateWord state={overview.state} />
        {overview.state !== "stopped" && <span>{size}</span>}
        <span>{overview.provider}</span>
        {left !== null && <span>{duration(left)} left</span>}
        {overview.cost && <span>{overview.cost}</span>}
      </p>
      {trouble && <Note level={trouble.level}>{trouble.sentence}</Note>}
    </div>
  );
}
