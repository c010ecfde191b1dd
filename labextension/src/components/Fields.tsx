import type { ComponentChildren } from "preact";
import { useEffect, useId, useMemo, useRef, useState } from "preact/hooks";
import type { Field, Outcome } from "../protocol";
import { Note } from "./basics";

export type Typed = Record<string, string>;

interface Props {
  fields: Field[];
  typed: Typed;
  onType(name: string, text: string): void;
  /** Its error is shown beside its field, or else below all of them. */
  outcome: Outcome | null;
  suggestions(field: Field): { value: string; label?: string }[];
  /** What stands between the main fields and the others. */
  children?: ComponentChildren;
}

/** A form's fields. An error is scrolled into view, and its field gets the focus. */
export function Fields({ fields, typed, onType, outcome, suggestions, children }: Props) {
  const id = useId();
  const box = useRef<HTMLDivElement>(null);
  const [unfolded, unfold] = useState(false);
  const rest = fields.filter((field) => !field.main);
  const atFault = fields.find((field) => field.name === outcome?.field);
  const sent = useMemo(() => typed, [outcome]); // An error goes once its field is changed.
  const filled = rest.filter(({ name }) => typed[name]).length;

  useEffect(() => {
    if (filled) unfold(true);
  }, [filled]);
  useEffect(() => {
    if (!outcome?.error) return;
    const input = box.current?.querySelector<HTMLElement>('[aria-invalid="true"]');
    const fold = input?.closest("details");
    if (fold) fold.open = true;
    input?.focus({ preventScroll: true });
    const place = input?.parentElement ?? box.current?.querySelector(".cs-error");
    place?.scrollIntoView({ block: "nearest" });
  }, [outcome]);

  function input(field: Field) {
    const { name, label, hint, kind, help, checked } = field;
    const error = field === atFault && typed[name] === sent[name] ? outcome?.error : null;
    const offered = kind === "choice" ? [] : suggestions(field);
    const shared = {
      id: `${id}-${name}`,
      name,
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
            onChange={(event) => onType(name, event.currentTarget.checked ? "yes" : "no")}
          />
        ) : kind === "choice" ? (
          <select
            {...shared}
            value={typed[name] || hint}
            onChange={(event) => onType(name, event.currentTarget.value)}
          >
            {field.suggestions.map((each) => (
              <option key={each}>{each}</option>
            ))}
          </select>
        ) : (
          <input
            {...shared}
            value={typed[name] ?? ""}
            placeholder={hint}
            list={offered.length ? `${shared.id}-offers` : undefined}
            inputMode={kind === "number" ? "numeric" : "text"}
            autocomplete="off"
            spellcheck={false}
            onInput={(event) => onType(name, event.currentTarget.value)}
          />
        )}
        {offered.length > 0 && (
          <datalist id={`${shared.id}-offers`}>
            {offered.map((offer) => (
              <option key={offer.value} {...offer} />
            ))}
          </datalist>
        )}
        <p id={shared["aria-describedby"]} class="cs-field-error" role="alert">
          {error}
        </p>
      </div>
    );
  }

  return (
    <div ref={box} class="cs-fields">
      {fields.filter((field) => field.main).map(input)}
      {children}
      {rest.length > 0 && (
        <details open={unfolded} onToggle={(event) => unfold(event.currentTarget.open)}>
          <summary>More settings</summary>
          {rest.map(input)}
        </details>
      )}
      {outcome?.error && !atFault && <Note level="error">{outcome.error}</Note>}
    </div>
  );
}
