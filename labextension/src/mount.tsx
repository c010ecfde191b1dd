import { render, type ComponentChild } from "preact";
import type { Store } from "./store";
import { Surroundings, type Place } from "./surroundings";

/** Or the notebook around it would take keys such as `x` and `m` for its own commands. */
export function keepKeys(element: HTMLElement): void {
  // On whatever has the focus, since that is what the notebook's shortcuts select.
  element.addEventListener("focusin", ({ target }) => {
    if (target instanceof HTMLElement) target.dataset.lmSuppressShortcuts = "true";
  });
}

/** Returns what ends the view, and its conversation. */
export function mount(element: HTMLElement, store: Store, place: Place, view: ComponentChild) {
  element.classList.add("cs-root");
  store.ask = (prompt) => place.ask(prompt);
  const sight = new ResizeObserver(() => store.rest(element.clientWidth === 0));
  sight.observe(element);
  render(<Surroundings.Provider value={{ store, place }}>{view}</Surroundings.Provider>, element);
  return () => {
    sight.disconnect();
    render(null, element);
    store.close();
  };
}
