import { useEffect, useRef, useState } from "preact/hooks";
import { useViewContext } from "../context";
import type { Outcome, Target } from "../protocol";
import { Hint, Note } from "./basics";
import { Fields, type Typed } from "./Fields";

/** What the form begins with: a script's path from the server's root, or an earlier job. */
export interface RunRequest {
  script?: string;
  like?: number;
}

/** The history never has the values of variables, so a page remembers those that it has sent. */
const sentVariables = new Map<string, string>();

export function RunForm(props: {
  session: Target;
  request: RunRequest;
  onClose(started?: number): void;
}) {
  const { store } = useViewContext();
  const { session, request } = props;
  const like = request.like ?? null;
  const form = useRef<HTMLFormElement>(null);
  const [given, setGiven] = useState<Outcome | null>(null);
  const [typed, setTyped] = useState<Typed>({});
  const [outcome, setOutcome] = useState<Outcome | "pending" | null>(null);

  useEffect(() => {
    let isCurrent = true;
    void store.request({ "@": "AskRunForm", session, like }).then((answer) => {
      if (!isCurrent) return;
      const values = Object.fromEntries(answer.fields.map(({ name, value }) => [name, value]));
      const env = sentVariables.get(`${session.id} ${like}`);
      setTyped({
        ...values,
        ...(env && { env }),
        ...(request.script && { script: request.script }),
      });
      setOutcome(null);
      setGiven(answer);
    });
    return () => void (isCurrent = false);
  }, [session.id, request]);
  useEffect(() => {
    form.current?.querySelector<HTMLElement>(`[name=${typed.script ? "args" : "script"}]`)?.focus();
  }, [given]);

  async function submit(event: Event) {
    event.preventDefault();
    if (outcome === "pending") return;
    setOutcome("pending");
    const result = await store.request({ "@": "RunScript", session, like, fields: typed });
    setOutcome(result);
    if (result.job === null) return;
    sentVariables.set(`${session.id} ${result.job}`, typed.env ?? "");
    props.onClose(result.job);
  }

  return (
    <form
      ref={form}
      class="cs-form cs-run"
      aria-label="New job"
      onSubmit={submit}
      onKeyDown={({ key }) => key === "Escape" && props.onClose()}
    >
      {!given && <Hint>Loading…</Hint>}
      {given?.error && <Note level="error">{given.error}</Note>}
      <Fields
        fields={given?.fields ?? []}
        typed={typed}
        onType={(name, text) => setTyped((before) => ({ ...before, [name]: text }))}
        outcome={outcome === "pending" ? null : outcome}
        suggestions={(field) => field.suggestions.map((value) => ({ value }))}
      />
      <div class="cs-buttons">
        <button type="submit" class="cs-primary" disabled={!given?.fields.length}>
          {outcome === "pending" ? "Sending…" : "Run"}
        </button>
        <button type="button" class="cs-link" onClick={() => props.onClose()}>
          Close
        </button>
      </div>
    </form>
  );
}
