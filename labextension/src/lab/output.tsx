import type { NotebookPanel } from "@jupyterlab/notebook";
import type { IRenderMime, IRenderMimeRegistry } from "@jupyterlab/rendermime";
import { Panel } from "@lumino/widgets";
import { Dashboard, type Subject } from "../components/Dashboard";
import { keepKeys } from "../mount";
import type { Host } from "../context";
import { View } from "./view";

export const MIME_TYPE = "application/vnd.clustersession.dashboard+json";
const JUST_MADE_SECONDS = 120;

const outputs = new Set<Output>();

/** Summaries are brought up to date only then, so that watching never changes a notebook. */
export function summariseOnSave(notebook: NotebookPanel): void {
  notebook.context.saveState.connect((_, state) => {
    if (state !== "started") return;
    for (const output of [...outputs]) if (notebook.contains(output)) output.summarise();
  });
}

/** A dashboard in a cell. Unlike a widget it needs no kernel, and so outlasts a reload or restart. */
export class Output extends Panel implements IRenderMime.IRenderer {
  private model?: IRenderMime.IMimeModel;
  private view?: View;

  constructor(
    private readonly address: string,
    private readonly host: Host,
    private readonly rendermime: IRenderMimeRegistry,
  ) {
    super();
    keepKeys(this.node);
    outputs.add(this);
  }

  async renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    this.model = model;
    if (this.widgets.length) return;
    const subject = model.data[MIME_TYPE] as unknown as Subject & { made: number };
    const view = (this.view = new View(this.address, this.host, <Dashboard subject={subject} />));
    this.addWidget(view);
    const unsubscribe = view.store.subscribe(() => {
      if (!view.store.session.unavailable?.unknown) return;
      unsubscribe();
      // Its kernel may know the session. In a notebook from elsewhere, the summary is all there is.
      if (Date.now() / 1000 - subject.made > JUST_MADE_SECONDS) return this.showSummary(model);
      const rest = Object.entries(model.data).filter(([kind]) => kind !== MIME_TYPE);
      model.setData({ data: Object.fromEntries(rest) });
    });
  }

  summarise(): void {
    const summary = this.view?.store.session.summary;
    if (!summary || !this.model) return;
    const undated = (text: unknown) => String(text).replace(/\n.*$/, "");
    if (undated(summary.text) === undated(this.model.data["text/plain"])) return;
    const forms = { "text/plain": summary.text, "text/html": summary.html };
    this.model.setData({ data: { ...this.model.data, ...forms } });
  }

  dispose(): void {
    outputs.delete(this);
    super.dispose();
  }

  private showSummary(model: IRenderMime.IMimeModel): void {
    const renderer = this.rendermime.createRenderer("text/html");
    this.view?.dispose();
    this.addWidget(renderer);
    void renderer.renderModel(model);
  }
}
