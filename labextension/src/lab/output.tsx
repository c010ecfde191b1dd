import type { IRenderMime } from "@jupyterlab/rendermime";
import { Panel } from "@lumino/widgets";
import { Dashboard, type Subject } from "../components/Dashboard";
import { keepKeys } from "../mount";
import type { Host } from "../context";
import { View } from "./view";

export const MIME_TYPE = "application/vnd.clustersession.dashboard+json";
const WIDGET_TYPE = "application/vnd.jupyter.widget-view+json";
const JUST_MADE_SECONDS = 120;

/** A dashboard in a cell. Unlike a widget it needs no kernel, and so outlasts a reload or restart. */
export class Output extends Panel implements IRenderMime.IRenderer {
  constructor(
    private readonly address: string,
    private readonly host: Host,
  ) {
    super();
    keepKeys(this.node);
  }

  async renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    if (this.widgets.length) return;
    const subject = model.data[MIME_TYPE] as unknown as Subject & { made: number };
    const view = new View(this.address, this.host, <Dashboard subject={subject} />);
    this.addWidget(view);
    view.store.subscribe(() => {
      const { summary, unavailable } = view.store.session;
      if (unavailable?.unknown) {
        // Its kernel may know the session. In a notebook from elsewhere, the summary is all there is.
        const gone = Date.now() / 1000 - subject.made > JUST_MADE_SECONDS ? WIDGET_TYPE : "";
        const rest = Object.entries(model.data).filter(
          ([kind]) => ![MIME_TYPE, gone].includes(kind),
        );
        model.setData({ data: Object.fromEntries(rest) });
      } else if (summary && summary.text !== model.data["text/plain"]) {
        const forms = { "text/plain": summary.text, "text/html": summary.html };
        model.setData({ data: { ...model.data, ...forms } });
      }
    });
  }
}
