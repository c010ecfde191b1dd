import type { ComponentChildren } from "preact";
import { useViewContext } from "../context";

const FRAME = /(File "[^"\n]+", line \d+)/;
const PLACE = /^File "(.+)", line (\d+)$/;
const NOT_THE_USERS = /(^|\/)(\.|(site|dist)-packages\/)/;
// A node that shares no folder has its copies of the user's paths under this.
const COPIES = /\/[^"]*\/work-[0-9a-f]+-node-\d+(?=\/)/;
const atHome = (file: string) => file.replace(COPIES, "");

/** The text, in which each line of a traceback opens its file. `short` drops the server's root. */
export function WithLinks({ text, short }: { text: string; short?: boolean }) {
  const { roots } = useViewContext().store;
  const shortened = (part: string) =>
    roots.reduce((rest, root) => rest.replace(`"${root}`, '"'), part.replace(COPIES, ""));
  return (
    <>
      {text.split(FRAME).map((part) => {
        const [, file, line] = PLACE.exec(part) ?? [];
        return file ? (
          <FileLink file={file} line={Number(line)}>
            {short ? shortened(part) : part}
          </FileLink>
        ) : (
          part
        );
      })}
    </>
  );
}

/** Plain text where JupyterLab could not open the file. */
export function FileLink(props: { file: string; line: number; children: ComponentChildren }) {
  const { store, host } = useViewContext();
  const file = atHome(props.file);
  const root = store.roots.find((each) => file.startsWith(each));
  const path = root && file.slice(root.length);
  if (!path || !host.openFile || NOT_THE_USERS.test(path)) return <>{props.children}</>;

  function open(event: Event) {
    event.preventDefault();
    if (path) host.openFile?.(path, props.line);
  }

  return (
    <a href="#" class="cs-link" title={`Open ${path} at line ${props.line}`} onClick={open}>
      {props.children}
    </a>
  );
}
