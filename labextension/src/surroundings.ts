import { createContext } from "preact";
import { useContext, useEffect, useReducer } from "preact/hooks";
import type { Target } from "./protocol";
import type { Store } from "./store";

export interface Confirmation {
  title: string;
  body: string;
  verb: string;
}

/** What the components ask of the place that they are shown in. JupyterLab can do all of it. */
export interface Place {
  confirm(question: Confirmation): Promise<boolean>;
  ask(prompt: string): Promise<string | null>;
  openDashboard?(session: Target, node?: string): void;
  openTerminal?(command: string, title: string): void;
  insertCell?(source: string): void;
}

export const Surroundings = createContext<{ store: Store; place: Place } | null>(null);

export function useSurroundings(): { store: Store; place: Place } {
  const surroundings = useContext(Surroundings);
  if (!surroundings) throw new Error("A component is outside its view.");
  return surroundings;
}

/** Renders the component again whenever the store changes. */
export function useStore(): Store {
  const { store } = useSurroundings();
  const [, refresh] = useReducer<number, undefined>((count) => count + 1, 0);
  useEffect(() => {
    refresh(undefined); // for what came between the render and now
    return store.subscribe(() => refresh(undefined));
  }, [store]);
  return store;
}
