import type { JupyterFrontEnd } from "@jupyterlab/application";
import { InputDialog, showErrorMessage, type ICommandPalette } from "@jupyterlab/apputils";
import { attachingCell } from "../components/Panel";
import { hasEnded, perform } from "../confirmations";
import type { Action } from "../protocol";
import type { Host } from "../context";
import type { View } from "./view";

export const CATEGORY = "Cluster";

/** They act on the session in the panel, and need it open, since a hidden one is not kept current. */
export function addPanelCommands(
  app: JupyterFrontEnd,
  palette: ICommandPalette | null,
  panel: View,
  host: Required<Host>,
  formRequests: EventTarget,
): void {
  const { store } = panel;
  const show = () => app.shell.activateById(panel.id);
  const live = () => panel.isVisible && (store.session.overview?.state ?? "stopped") !== "stopped";
  const job = () => {
    const card = store.session.overview?.job;
    return live() && card && !hasEnded(card.state) ? card : null;
  };

  function add(name: string, label: string, isEnabled: () => unknown, execute: () => unknown) {
    const command = `clustersession:${name}`;
    app.commands.addCommand(command, { label, execute, isEnabled: () => Boolean(isEnabled()) });
    palette?.addItem({ command, category: CATEGORY });
  }

  async function act(verb: Action["verb"], subject: string | number | null | undefined) {
    if (subject === null || subject === undefined) return;
    const error = await perform(store, host, verb, String(subject));
    if (error) await showErrorMessage("It was not done", error);
  }

  async function chooseNode(title: string) {
    const items = store.session.nodes.map(({ node }) => node);
    return (await InputDialog.getItem({ title, items })).value;
  }

  async function chooseSize() {
    const value = store.session.overview?.wanted_nodes;
    return (await InputDialog.getNumber({ title: "Number of nodes", value })).value;
  }

  add("show-panel", "Show Cluster Sessions", () => true, show);
  add(
    "start",
    "Start Cluster Session…",
    () => true,
    () => {
      show();
      formRequests.dispatchEvent(new Event("open"));
    },
  );
  add(
    "attach",
    "Insert Cell That Attaches to Cluster Session",
    () => store.subscription.session,
    () => {
      if (store.subscription.session) host.insertCell(attachingCell(store.subscription.session));
    },
  );
  add("scale", "Scale Cluster Session…", live, async () => act("scale", await chooseSize()));
  add("kill", "Kill Cluster Node…", live, async () => act("kill", await chooseNode("Kill")));
  add("restart", "Restart Cluster Node…", live, async () =>
    act("restart", await chooseNode("Restart")),
  );
  add(
    "pause",
    "Pause or Resume Cluster Job",
    () => job()?.elastic,
    () => act(job()?.pause_wanted ? "resume" : "pause", job()?.id),
  );
  add("cancel", "Cancel Cluster Job…", job, () => act("cancel", job()?.id));
  add("stop", "Stop Cluster Session…", live, () => act("stop", ""));
}
