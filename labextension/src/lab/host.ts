import type { JupyterFrontEnd } from "@jupyterlab/application";
import { Dialog, InputDialog, showDialog, type MainAreaWidget } from "@jupyterlab/apputils";
import { PageConfig, URLExt } from "@jupyterlab/coreutils";
import { NotebookActions, type INotebookTracker, type NotebookPanel } from "@jupyterlab/notebook";
import type { Terminal } from "@jupyterlab/services";
import type { Widget } from "@lumino/widgets";
import type { Host } from "../context";

export const OPEN_DASHBOARD = "clustersession:open-dashboard";

type Editor = NonNullable<NonNullable<NotebookPanel["content"]["activeCell"]>["editor"]>;
type EditorTab = MainAreaWidget<Widget & { editor: Editor }>;
type TerminalTab = MainAreaWidget<Widget & { session: Terminal.ITerminalConnection }>;

export function labHost(app: JupyterFrontEnd, notebooks: INotebookTracker | null): Required<Host> {
  return {
    async confirm({ title, body, verb }) {
      const buttons = [
        Dialog.cancelButton({ label: "Go back" }),
        Dialog.warnButton({ label: verb }),
      ];
      return (await showDialog({ title, body, buttons })).button.accept;
    },

    async ask(label) {
      const options = { title: "A login asks", label, okLabel: "Send" };
      const secret = !label.includes("(yes/no");
      return (await (secret ? InputDialog.getPassword(options) : InputDialog.getText(options)))
        .value;
    },

    openDashboard(session, request) {
      void app.commands.execute(OPEN_DASHBOARD, { ...session, request: { ...request } });
    },

    async openFile(path, line) {
      const tab: EditorTab = await app.commands.execute("docmanager:open", {
        path,
        factory: "Editor",
      });
      await tab.revealed;
      const { editor } = tab.content;
      editor.setCursorPosition({ line: Math.min(line, editor.lineCount) - 1, column: 0 });
      editor.focus();
    },

    traceAddress: (key) => URLExt.join(PageConfig.getBaseUrl(), "clustersession/trace", key),

    async openTerminal(command, title) {
      if (!app.commands.hasCommand("terminal:create-new")) {
        const body = `This server has no terminals. In one of your own, run: ${command}`;
        await showDialog({ title: `Terminal on ${title}`, body, buttons: [Dialog.okButton()] });
        return;
      }
      const tab: TerminalTab = await app.commands.execute("terminal:create-new");
      tab.content.session.send({ type: "stdin", content: [`${command}\r`] });
    },

    async insertCell(source) {
      const panel: NotebookPanel | undefined =
        notebooks?.currentWidget ?? (await app.commands.execute("notebook:create-new"));
      if (!panel) return;
      await panel.context.ready;
      const { content: notebook } = panel;
      const active = notebook.activeCell?.model;
      if (active?.type !== "code" || active.sharedModel.source)
        NotebookActions.insertBelow(notebook);
      notebook.activeCell?.model.sharedModel.setSource(source);
      app.shell.activateById(panel.id);
    },
  };
}
