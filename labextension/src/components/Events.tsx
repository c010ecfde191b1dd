import { useState } from "preact/hooks";
import { clock, pace } from "../format";
import type { EventRow } from "../protocol";
import { Hint, Section } from "./basics";

const FIRST = 8;
const MORE = 200;
const BAD = /kill|lost|failed|stuck|silent|forced/;

export function Events({ events }: { events: EventRow[] }) {
  const [more, showMore] = useState(false);
  const notable = events.filter(({ routine, kind }) => !routine && kind !== "checkpoint");
  const shown = more ? events.slice(-MORE) : notable.slice(-FIRST);
  return (
    <Section title="Events">
      {shown.length === 0 && <Hint>Nothing of note so far.</Hint>}
      <ol class="cs-events">
        {shown.toReversed().map(({ time, kind, message, took }) => (
          <li key={`${time} ${message}`} class={BAD.test(kind) ? "cs-adverse" : ""}>
            <time class="cs-dim">{clock(time)}</time>
            <span>
              {took !== null && <strong class="cs-took">Recovered in {pace(took)}</strong>}
              {message}
            </span>
          </li>
        ))}
      </ol>
      {(more || events.length > shown.length) && (
        <button type="button" class="cs-link" onClick={() => showMore(!more)}>
          {more ? "Show fewer" : "Show more"}
        </button>
      )}
    </Section>
  );
}
