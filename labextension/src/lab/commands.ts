import type { JupyterFrontEnd } from "@jupyterlab/application";
import { InputDialog, showErrorMessage, type ICommandPalette } from "@jupyterlab/apputils";
import { attachingCell } from "../components/Panel";
import { hasEnded, perform } from "../confirmations";
import type { Action } from "../protocol";
import type { Host } from "../context";
import type { View } from "./view";

export const CATEGORY = "Cluster";

type Subject = string | number | null | undefined;

/**
 * They act on the dashboard that is in front, or else on the session in the panel. The panel must
 * be open then, since a hidden one is not kept current.
 */
export function addPanelCommands(
  app: JupyterFrontEnd,
  palette: ICommandPalette | null,
  panel: View,
  inFront: () => View | null,
  host: Required<Host>,
  formRequests: EventTarget,
): void {
  const view = () => inFront() ?? panel;
  const show = () => app.shell.activateById(panel.id);
  const overview = () => view().store.session.overview;
  const session = () => view().store.subscription.session;
  const live = () => view().isVisible && (overview()?.state ?? "stopped") !== "stopped";
  const job = () => {
    const card = overview()?.job;
    return live() && card && !hasEnded(card.state) ? card : null;
  };

  function add(name: string, label: string, isEnabled: () => unknown, execute: () => unknown) {
    const command = `clustersession:${name}`;
    app.commands.addCommand(command, { label, execute, isEnabled: () => Boolean(isEnabled()) });
    palette?.addItem({ command, category: CATEGORY });
  }

  /** The view is chosen before any dialog, during which another may come to the front. */
  async function act(verb: Action["verb"], choose: () => Subject | Promise<Subject>) {
    const { store } = view();
    const subject = await choose();
    if (subject === null || subject === undefined) return;
    const error = await perform(store, host, verb, String(subject));
    if (error) await showErrorMessage("It was not done", error);
  }

  async function chooseNode(verb: string) {
    const items = view().store.session.nodes.map(({ node }) => node);
    const title = `${verb} a node of session ${session()?.name}`;
    return (await InputDialog.getItem({ title, items })).value;
  }

  async function chooseSize() {
    const title = `Number of nodes of session ${session()?.name}`;
    return (await InputDialog.getNumber({ title, value: overview()?.wanted_nodes })).value;
  }

  add("show-panel", "Show Cluster Sessions", () => true, show);
  add(
    "start",
    "Start Cluster Session…",
    () => true,
    () => {
      show();
      formRequests.dispatchEvent(new Event("start"));
    },
  );
  add("attach", "Insert Cell That Attaches to Cluster Session", session, () => {
    const target = session();
    if (target) host.insertCell(attachingCell(target));
  });
  add("scale", "Scale Cluster Session…", live, () => act("scale", chooseSize));
  add("kill", "Kill Cluster Node…", live, () => act("kill", () => chooseNode("Kill")));
  add("restart", "Restart Cluster Node…", live, () => act("restart", () => chooseNode("Restart")));
  add(
    "pause",
    "Pause or Resume Cluster Job",
    () => job()?.elastic || job()?.breakpoints.length,
    () =>
      act(job()?.pause_wanted || job()?.breakpoints.length ? "resume" : "pause", () => job()?.id),
  );
  add(
    "run-again",
    "Run Cluster Job Again…",
    () => live() && panel.store.session.overview?.job,
    () => {
      const detail = { like: panel.store.session.overview?.job?.id };
      show();
      formRequests.dispatchEvent(new CustomEvent("run", { detail }));
    },
  );
  add("compare", "Compare Cluster Jobs", session, () => {
    const target = session();
    if (target) host.openDashboard(target, { view: "Compare" });
  });
  add("profile", "Profile Cluster Job", job, () => {
    const target = session();
    if (target) host.openDashboard(target, { view: "Profile", job: job()?.id });
  });
  add("cancel", "Cancel Cluster Job…", job, () => act("cancel", () => job()?.id));
  add("stop", "Stop Cluster Session…", live, () => act("stop", () => ""));
}
