import { useId, useRef, useState } from "preact/hooks";
import type { Choice, Listing, Offer, Outcome, Target } from "../protocol";
import { useViewContext } from "../context";
import { Note } from "./basics";
import { Fields } from "./Fields";
import { describe, Offers } from "./Offers";

export function StartForm(props: {
  listing: Listing;
  onSubmit: () => void;
  onStarted: (session: Target) => void;
}) {
  const { store } = useViewContext();
  const { choices, problem } = props.listing;
  const id = useId();
  const [name, setName] = useState<string | null>(null);
  const [typed, setTyped] = useState<Record<string, string>>({});
  const [outcome, setOutcome] = useState<Outcome | "pending" | null>(null);
  const [offered, setOffered] = useState<Outcome | "pending" | null>(null);
  const asked = useRef(0); // Only the answer to the latest question is shown.
  const choice = choices.find((each) => each.name === name) ?? choices[0];
  if (!choice) return null;

  const offers = offered === "pending" ? [] : (offered?.offers ?? []);
  const valuesOf = ({ fields }: Choice) =>
    Object.fromEntries(fields.map(({ name }) => [name, typed[name] ?? ""]));

  async function askOffers(of: Choice) {
    const number = ++asked.current;
    setOffered("pending");
    const result = await store.request({ "@": "AskOffers", choice: of.name, fields: valuesOf(of) });
    if (number === asked.current) setOffered(result);
  }

  function choose(chosen: string) {
    setName(chosen);
    setOutcome(null);
    setOffered(null);
    asked.current++;
    const next = choices.find((each) => each.name === chosen);
    // A login can ask for a code, so that waits for a click.
    if (next?.has_offers && !typed.login) void askOffers(next);
  }

  function pick({ setting, value }: Offer) {
    // A flag joins the others in its field, and replaces only its like.
    const flag = value.match(/^--[\w-]+=/)?.[0];
    const words = flag ? (typed[setting] ?? "").split(" ") : [];
    const kept = words.filter((word) => word && flag && !word.startsWith(flag));
    setTyped((before) => ({ ...before, [setting]: [...kept, value].join(" ") }));
  }

  async function submit(event: Event) {
    event.preventDefault();
    if (!choice) return;
    setOutcome("pending");
    props.onSubmit();
    const fields = valuesOf(choice);
    const result = await store.request({ "@": "Start", choice: choice.name, fields });
    setOutcome(result);
    if (result.started) props.onStarted(result.started);
  }

  return (
    <form class="cs-form" aria-label="New session" onSubmit={submit}>
      {problem && <Note level="warning">{problem}</Note>}
      <div class="cs-field">
        <label for={id}>Where</label>
        <select id={id} value={choice.name} onChange={(event) => choose(event.currentTarget.value)}>
          {choices.map(({ name, title }) => (
            <option key={name} value={name}>
              {title}
            </option>
          ))}
        </select>
      </div>
      <Fields
        fields={choice.fields}
        typed={typed}
        onType={(name, text) => setTyped((before) => ({ ...before, [name]: text }))}
        outcome={outcome === "pending" ? null : outcome}
        suggestions={({ name }) =>
          offers
            .filter((offer) => offer.setting === name)
            .map((offer) => ({ value: offer.value, label: describe(offer) }))
        }
      >
        {choice.has_offers && (
          <Offers outcome={offered} onRefresh={() => void askOffers(choice)} onPick={pick} />
        )}
      </Fields>
      <div class="cs-buttons">
        <button type="submit" class="cs-primary" disabled={outcome === "pending"}>
          {outcome === "pending" ? "Starting…" : "Start"}
        </button>
      </div>
    </form>
  );
}
