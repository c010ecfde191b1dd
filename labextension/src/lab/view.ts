import { Widget } from "@lumino/widgets";
import type { ComponentChild } from "preact";
import { mount } from "../mount";
import { Store } from "../store";
import type { Place } from "../surroundings";
import { overSocket } from "../transports";

/** Our components as a Lumino widget, whose end is also that of its conversation. */
export class View extends Widget {
  readonly store: Store;
  private readonly unmount: () => void;

  constructor(address: string, place: Place, content: ComponentChild) {
    super();
    this.store = new Store(overSocket(address));
    this.unmount = mount(this.node, this.store, place, content);
  }

  dispose(): void {
    if (!this.isDisposed) this.unmount();
    super.dispose();
  }
}
