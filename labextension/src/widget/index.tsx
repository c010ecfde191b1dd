import { Dashboard, type Subject } from "../components/Dashboard";
import { keepKeys, mount } from "../mount";
import { Store } from "../store";
import { overSocket, socketAddress, throughKernel, type WidgetChannel } from "../transports";
import { plainPlace } from "./dialogs";

const SOCKET_PATIENCE_MS = 4000;

type Model = WidgetChannel & { get(name: "subject"): Subject };

function render({ model, el }: { model: Model; el: HTMLElement }): () => void {
  keepKeys(el);
  const address = socketAddress();
  const store = new Store(address ? overSocket(address) : throughKernel(model));
  const unmount = mount(el, store, plainPlace(el), <Dashboard subject={model.get("subject")} />);
  if (!address) return unmount;

  // A kernel on another host, or with another home, has sessions that the server does not.
  const patience = setTimeout(() => store.connected || fallBack(), SOCKET_PATIENCE_MS);
  const unsubscribe = store.subscribe(() => store.session.unavailable?.unknown && fallBack());

  function fallBack() {
    clearTimeout(patience);
    unsubscribe();
    store.switchTo(throughKernel(model));
  }

  return () => {
    clearTimeout(patience);
    unmount();
  };
}

export default { render };
