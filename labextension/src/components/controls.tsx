import { useState } from "preact/hooks";
import { perform } from "../confirmations";
import { duration } from "../format";
import type { Action } from "../protocol";
import { useViewContext } from "../context";
import { IconButton, Note } from "./basics";

export interface Controls {
  act(verb: Action["verb"], subject?: string | number): Promise<void>;
  disabled: boolean;
  error: string | null;
  dismiss(): void;
}

export function useControls(): Controls {
  const { store, host } = useViewContext();
  const [error, setError] = useState<string | null>(null);
  const { overview } = store.session;
  return {
    act: async (verb, subject = "") => setError(await perform(store, host, verb, String(subject))),
    disabled: store.staleFor > 0 || ["stopping", "stopped"].includes(overview?.state ?? "stopped"),
    error,
    dismiss: () => setError(null),
  };
}

/** Why what is shown may be out of date, and what a button could not do. */
export function Alerts({ controls }: { controls: Controls }) {
  const { store } = useViewContext();
  const { unavailable } = store.session;
  const since = `Out of date by ${duration(store.staleFor)}.`;
  return (
    <>
      {(store.staleFor > 0 || unavailable) && (
        <Note level="warning">
          {!store.connected
            ? `No connection to Jupyter. ${since} Trying again…`
            : (unavailable?.message ?? `${since} Waiting for an answer…`)}
        </Note>
      )}
      {controls.error && (
        <Note level="error">
          <span>{controls.error}</span>
          <IconButton icon="kill" label="Dismiss" onClick={controls.dismiss} />
        </Note>
      )}
    </>
  );
}
