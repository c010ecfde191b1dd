import { counted, duration } from "../format";
import type { Overview } from "../protocol";
import { StateWord } from "./basics";

export function Status({ overview }: { overview: Overview }) {
  const { live_ranks: live, wanted_ranks: wanted, seconds_left: left, running } = overview;
  const atWork = wanted !== null && (live > 0 || running.length > 0);
  const size = atWork
    ? `${live} of ${counted(wanted, "rank")} live`
    : counted(overview.wanted_nodes, "node");
  return (
    <p class="cs-facts cs-status">
      <StateWord state={overview.state} />
      {overview.state !== "stopped" && <span>{size}</span>}
      <span>{overview.provider}</span>
      {left !== null && <span>{duration(left)} left</span>}
      {overview.cost && <span>{overview.cost}</span>}
    </p>
  );
}
