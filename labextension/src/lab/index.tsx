import {
  ILayoutRestorer,
  type JupyterFrontEnd,
  type JupyterFrontEndPlugin,
} from "@jupyterlab/application";
import { ICommandPalette } from "@jupyterlab/apputils";
import { IFileBrowserFactory } from "@jupyterlab/filebrowser";
import { INotebookTracker } from "@jupyterlab/notebook";
import { IRenderMimeRegistry } from "@jupyterlab/rendermime";
import { Widget } from "@lumino/widgets";
import { Panel } from "../components/Panel";
import { socketAddress } from "../transports";
import { addPanelCommands } from "./commands";
import { icon } from "./icon";
import { MIME_TYPE, Output, summariseOnSave } from "./output";
import { labHost } from "./host";
import { addScriptCommands } from "./scripts";
import { addDashboardTabs, dashboardInFront } from "./tabs";
import { View } from "./view";

const BEFORE_WIDGETS = -20;

function activate(
  app: JupyterFrontEnd,
  palette: ICommandPalette | null,
  restorer: ILayoutRestorer | null,
  notebooks: INotebookTracker | null,
  rendermime: IRenderMimeRegistry | null,
  browsers: IFileBrowserFactory | null,
): void {
  const address = socketAddress();
  const host = labHost(app, notebooks);
  const formRequests = new EventTarget();
  const panel = address
    ? new View(address, host, <Panel formRequests={formRequests} />)
    : withoutServer();
  panel.id = "clustersession-panel";
  panel.addClass("cs-sidebar");
  Object.assign(panel.title, { icon, caption: "Cluster sessions" });
  app.shell.add(panel, "left", { rank: 250 });
  restorer?.add(panel, panel.id);
  if (!address || !(panel instanceof View)) return;

  addDashboardTabs(
    app,
    { address, host, palette, restorer },
    () => panel.store.subscription.session,
  );
  addPanelCommands(app, palette, panel, () => dashboardInFront(app), host, formRequests);
  addScriptCommands(app, palette, browsers, (script) => {
    app.shell.activateById(panel.id);
    formRequests.dispatchEvent(new CustomEvent("run", { detail: { script } }));
  });
  if (!rendermime) return;
  const createRenderer = () => new Output(address, host, rendermime);
  rendermime.addFactory({ safe: false, mimeTypes: [MIME_TYPE], createRenderer }, BEFORE_WIDGETS);
  notebooks?.widgetAdded.connect((_, notebook) => summariseOnSave(notebook));
}

function withoutServer(): Widget {
  const panel = new Widget();
  panel.addClass("cs-root");
  const note = panel.node.appendChild(document.createElement("p"));
  note.className = "cs-note cs-warning";
  note.textContent =
    "The server extension is not running. Restart JupyterLab; if that does not help, run " +
    "`jupyter server extension enable clustersession` first.";
  return panel;
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: "clustersession:plugin",
  description: "Start, watch and steer cluster sessions.",
  autoStart: true,
  optional: [
    ICommandPalette,
    ILayoutRestorer,
    INotebookTracker,
    IRenderMimeRegistry,
    IFileBrowserFactory,
  ],
  activate,
};

export default plugin;
