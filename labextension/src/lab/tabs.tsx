import type { ILayoutRestorer, JupyterFrontEnd } from "@jupyterlab/application";
import { MainAreaWidget, WidgetTracker, type ICommandPalette } from "@jupyterlab/apputils";
import { Dashboard } from "../components/Dashboard";
import type { Target } from "../protocol";
import type { DashboardRequest, Host } from "../context";
import { CATEGORY } from "./commands";
import { icon } from "./icon";
import { OPEN_DASHBOARD } from "./host";
import { View } from "./view";

interface Services {
  address: string;
  host: Host;
  palette: ICommandPalette | null;
  restorer: ILayoutRestorer | null;
}

class Tab extends MainAreaWidget<View> {
  constructor(
    readonly session: Target,
    readonly requests: EventTarget,
    content: View,
  ) {
    super({ content });
    this.id = `clustersession-dashboard-${session.id}`;
    Object.assign(this.title, { icon, label: session.name, caption: `Session ${session.name}` });
    content.addClass("cs-tab");
  }
}

/** The dashboard that is in front in the main area, if one is. */
export function dashboardInFront(app: JupyterFrontEnd): View | null {
  const front = app.shell.currentWidget;
  return front instanceof Tab ? front.content : null;
}

/** One tab a session, which a reload brings back. */
export function addDashboardTabs(
  app: JupyterFrontEnd,
  { address, host, palette, restorer }: Services,
  inPanel: () => Target | null,
): void {
  const tabs = new WidgetTracker<Tab>({ namespace: "clustersession" });
  app.commands.addCommand(OPEN_DASHBOARD, {
    label: "Open Cluster Dashboard",
    isEnabled: (args) => Boolean(args.id ?? inPanel()),
    execute(args) {
      const session = args.id ? { name: String(args.name), id: String(args.id) } : inPanel();
      if (!session) return;
      const request = args.request as DashboardRequest | undefined;
      let tab = tabs.find((each) => each.session.id === session.id);
      if (tab) {
        if (request) tab.requests.dispatchEvent(new CustomEvent("show", { detail: request }));
      } else {
        const requests = new EventTarget();
        const view = (
          <Dashboard subject={{ session, job: null }} first={request} requests={requests} />
        );
        tab = new Tab(session, requests, new View(address, host, view));
        void tabs.add(tab);
        app.shell.add(tab, "main");
      }
      app.shell.activateById(tab.id);
    },
  });
  palette?.addItem({ command: OPEN_DASHBOARD, category: CATEGORY });
  void restorer?.restore(tabs, {
    command: OPEN_DASHBOARD,
    args: (tab) => ({ ...tab.session }),
    name: (tab) => tab.session.id,
  });
}
