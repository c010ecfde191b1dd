import { render, type ComponentChild } from "preact";
import type { Store } from "./store";
import { ViewContext, type Host } from "./context";

/** Stops the notebook around the element from taking keys such as `x` and `m` as its commands. */
export function keepKeys(element: HTMLElement): void {
  // The notebook's shortcuts look for this mark on the element that has the focus.
  element.addEventListener("focusin", ({ target }) => {
    if (target instanceof HTMLElement) target.dataset.lmSuppressShortcuts = "true";
  });
}

/** Returns a function that removes the view and closes its connection. */
export function mount(element: HTMLElement, store: Store, host: Host, view: ComponentChild) {
  element.classList.add("cs-root");
  store.ask = (prompt) => host.ask(prompt);
  const visibility = new ResizeObserver(() => store.setHidden(element.clientWidth === 0));
  visibility.observe(element);
  render(<ViewContext.Provider value={{ store, host }}>{view}</ViewContext.Provider>, element);
  return () => {
    visibility.disconnect();
    render(null, element);
    store.close();
  };
}
