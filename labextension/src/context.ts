import { createContext } from "preact";
import { useContext, useEffect, useReducer } from "preact/hooks";
import type { Target } from "./protocol";
import type { Store } from "./store";

export interface Confirmation {
  title: string;
  body: string;
  verb: string;
}

/** What a dashboard is to show. With a job, its profile is recorded at once. */
export interface DashboardRequest {
  view?: "Training" | "Compare" | "Profile";
  job?: number;
  node?: string;
}

/** What components need from the application that shows them. JupyterLab offers all of it. */
export interface Host {
  confirm(question: Confirmation): Promise<boolean>;
  ask(prompt: string): Promise<string | null>;
  openDashboard?(session: Target, request?: DashboardRequest): void;
  /** The path is from the server's root. */
  openFile?(path: string, line: number): void;
  traceAddress?(key: string): string;
  openTerminal?(command: string, title: string): void;
  insertCell?(source: string): void;
}

export const ViewContext = createContext<{ store: Store; host: Host } | null>(null);

export function useViewContext(): { store: Store; host: Host } {
  const context = useContext(ViewContext);
  if (!context) throw new Error("A component is outside its view.");
  return context;
}

/** Renders the component again whenever the store changes. */
export function useStore(): Store {
  const { store } = useViewContext();
  const [, refresh] = useReducer<number, undefined>((count) => count + 1, 0);
  useEffect(() => {
    refresh(undefined); // The store may have changed since the render.
    return store.subscribe(() => refresh(undefined));
  }, [store]);
  return store;
}
