import type { JupyterFrontEnd } from "@jupyterlab/application";
import { CommandToolbarButton, type ICommandPalette } from "@jupyterlab/apputils";
import { DocumentWidget } from "@jupyterlab/docregistry";
import type { IFileBrowserFactory } from "@jupyterlab/filebrowser";
import { CATEGORY } from "./commands";
import { icon } from "./icon";

const RUN_SELECTED = "clustersession:run-selected";
const RUN_OPEN = "clustersession:run-open";
const RUN = "clustersession:run";
const isScript = (path?: string) => Boolean(path?.endsWith(".py"));

/** Ways from a script to the panel's form: the file browser, the editor and the palette. */
export function addScriptCommands(
  app: JupyterFrontEnd,
  palette: ICommandPalette | null,
  browsers: IFileBrowserFactory | null,
  openForm: (script?: string) => void,
): void {
  const documents = () => [...app.shell.widgets("main")].filter((w) => w instanceof DocumentWidget);
  const selected = () => [...(browsers?.tracker.currentWidget?.selectedItems() ?? [])][0]?.path;

  function inFront(): string | undefined {
    const front = app.shell.currentWidget;
    const path = front instanceof DocumentWidget ? front.context.path : undefined;
    return isScript(path) ? path : undefined;
  }

  /** What the editor shows is what should run. */
  async function run(path?: string) {
    const open = documents().find(({ context }) => context.path === path)?.context;
    if (open?.model.dirty) await open.save();
    openForm(path);
  }

  const label = "Run on Cluster…";
  app.commands.addCommand(RUN, { label: "Run Script on Cluster…", execute: () => run(inFront()) });
  app.commands.addCommand(RUN_SELECTED, { label, icon, execute: () => run(selected()) });
  app.commands.addCommand(RUN_OPEN, {
    label,
    icon: (args) => (args.path ? undefined : icon), // A toolbar has no room between the two.
    isVisible: (args) => isScript((args.path as string | undefined) ?? inFront()),
    execute: () => run(inFront()),
  });
  palette?.addItem({ command: RUN, category: CATEGORY });
  const selector = '.jp-DirListing-item[data-file-type="python"]';
  app.contextMenu.addItem({ command: RUN_SELECTED, selector, rank: 3 });
  app.contextMenu.addItem({ command: RUN_OPEN, selector: ".jp-FileEditor", rank: 0 });
  app.docRegistry.addWidgetExtension("Editor", {
    createNew(editor: DocumentWidget, { path }) {
      if (!isScript(path)) return;
      const button = new CommandToolbarButton({
        commands: app.commands,
        id: RUN_OPEN,
        args: { path },
      });
      editor.toolbar.addItem("clustersession-run", button);
      return button;
    },
  });
}
