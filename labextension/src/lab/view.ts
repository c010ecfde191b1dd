import { Widget } from "@lumino/widgets";
import type { ComponentChild } from "preact";
import { mount } from "../mount";
import { Store } from "../store";
import type { Host } from "../context";
import { overSocket } from "../transports";

/** Our components as a Lumino widget, which closes its connection when it is disposed. */
export class View extends Widget {
  readonly store: Store;
  private readonly unmount: () => void;

  constructor(address: string, host: Host, content: ComponentChild) {
    super();
    this.store = new Store(overSocket(address));
    this.unmount = mount(this.node, this.store, host, content);
  }

  dispose(): void {
    if (!this.isDisposed) this.unmount();
    super.dispose();
  }
}
