import { render, type ComponentChildren } from "preact";
import type { Host } from "../context";

/** For a widget, which has no JupyterLab to ask through, and in VS Code no `confirm()` either. */
export function plainPlace(parent: HTMLElement): Host {
  function open(title: string, body: ComponentChildren, verb: string): Promise<FormData | null> {
    const dialog = parent.appendChild(document.createElement("dialog"));
    dialog.className = "cs-dialog";
    dialog.ariaLabel = title;
    return new Promise((resolve) => {
      dialog.onclose = () => {
        resolve(null);
        dialog.remove();
      };
      const submit = (event: Event & { currentTarget: HTMLFormElement }) => {
        event.preventDefault();
        resolve(new FormData(event.currentTarget));
        dialog.close();
      };
      render(
        <form onSubmit={submit}>
          <h1>{title}</h1>
          {body}
          <footer>
            <button type="button" class="cs-link" onClick={() => dialog.close()}>
              Go back
            </button>
            <button type="submit" class="cs-primary">
              {verb}
            </button>
          </footer>
        </form>,
        dialog,
      );
      dialog.showModal();
    });
  }

  return {
    confirm: async ({ title, body, verb }) => (await open(title, <p>{body}</p>, verb)) !== null,
    async ask(prompt) {
      const field = (
        <label class="cs-field">
          {prompt}
          <input name="answer" type="password" autocomplete="off" />
        </label>
      );
      return (await open("A login asks", field, "Send"))?.get("answer")?.toString() ?? null;
    },
  };
}
