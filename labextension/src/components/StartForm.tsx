import { useId, useState } from "preact/hooks";
import type { Field, Listing, Outcome, Target } from "../protocol";
import { useViewContext } from "../context";
import { Note } from "./basics";

export function StartForm(props: { listing: Listing; onStarted: (session: Target) => void }) {
  const { store } = useViewContext();
  const { choices, problem } = props.listing;
  const id = useId();
  const [name, setName] = useState<string | null>(null);
  const [typed, setTyped] = useState<Record<string, string>>({});
  const [outcome, setOutcome] = useState<Outcome | "pending" | null>(null);
  const [unfolded, unfold] = useState(false);
  const choice = choices.find((each) => each.name === name) ?? choices[0];
  if (!choice) return null;
  const failure = outcome === "pending" ? null : outcome;
  const rest = choice.fields.filter((field) => !field.main);

  async function submit(event: Event) {
    event.preventDefault();
    if (!choice) return;
    setOutcome("pending");
    const fields = Object.fromEntries(choice.fields.map(({ name }) => [name, typed[name] ?? ""]));
    const result = await store.request({ "@": "Start", choice: choice.name, fields });
    setOutcome(result);
    if (rest.some((field) => field.name === result.field)) unfold(true);
    if (result.started) props.onStarted(result.started);
  }

  function input({ name, label, hint, kind, help, checked }: Field) {
    const error = failure?.field === name ? failure.error : null;
    const type = (text: string) => setTyped((before) => ({ ...before, [name]: text }));
    const shared = {
      id: `${id}-${name}`,
      "aria-invalid": !!error,
      "aria-describedby": `${id}-${name}-error`,
    };
    return (
      <div key={name} class={`cs-field cs-${kind}`} title={help}>
        <label for={shared.id}>{label}</label>
        {kind === "switch" ? (
          <input
            {...shared}
            type="checkbox"
            checked={typed[name] ? typed[name] === "yes" : checked}
            onChange={(event) => type(event.currentTarget.checked ? "yes" : "no")}
          />
        ) : (
          <input
            {...shared}
            value={typed[name] ?? ""}
            placeholder={hint}
            inputMode={kind === "number" ? "numeric" : "text"}
            spellcheck={false}
            onInput={(event) => type(event.currentTarget.value)}
          />
        )}
        <p id={shared["aria-describedby"]} class="cs-field-error" role="alert">
          {error}
        </p>
      </div>
    );
  }

  return (
    <form class="cs-form" aria-label="New session" onSubmit={submit}>
      {problem && <Note level="warning">{problem}</Note>}
      <div class="cs-field">
        <label for={id}>Where</label>
        <select
          id={id}
          value={choice.name}
          onChange={(event) => {
            setName(event.currentTarget.value);
            setOutcome(null);
          }}
        >
          {choices.map(({ name, title }) => (
            <option key={name} value={name}>
              {title}
            </option>
          ))}
        </select>
      </div>
      {choice.fields.filter((field) => field.main).map(input)}
      {rest.length > 0 && (
        <details open={unfolded} onToggle={(event) => unfold(event.currentTarget.open)}>
          <summary>More settings</summary>
          {rest.map(input)}
        </details>
      )}
      {failure?.error && !choice.fields.some((field) => field.name === failure.field) && (
        <Note level="error">{failure.error}</Note>
      )}
      <button type="submit" class="cs-primary" disabled={outcome === "pending"}>
        {outcome === "pending" ? "Starting…" : "Start"}
      </button>
    </form>
  );
}
