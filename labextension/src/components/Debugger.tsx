import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { useViewContext } from "../context";
import type { JobSummary, StoppedRank } from "../protocol";
import { Note } from "./basics";
import { FileLink } from "./Traceback";

const BUTTONS = { Next: "next", Step: "step", Continue: "continue" };

/** Who is stopped where, and a pdb prompt on one of those ranks. */
export function Debugger({ job }: { job: JobSummary }) {
  const [rank, choose] = useState<number | null>(null);
  // By rank and prompt: what the debugger printed, and then what was sent to it from here.
  const said = useRef(new Map<number, Map<number, [string, string]>>());
  const stopped = job.breakpoints.find((each) => each.rank === rank) ?? job.breakpoints[0];
  if (!stopped) return null;
  const transcript = said.current.get(stopped.rank) ?? new Map<number, [string, string]>();
  said.current.set(stopped.rank, transcript);
  transcript.set(stopped.number, [stopped.output, transcript.get(stopped.number)?.[1] ?? ""]);

  return (
    <div class="cs-debugger" role="group" aria-label="Debugger">
      {job.breakpoints.length > 1 && (
        <select
          aria-label="Rank to debug"
          value={stopped.rank}
          onChange={(event) => choose(Number(event.currentTarget.value))}
        >
          {job.breakpoints.map((each) => (
            <option key={each.rank} value={each.rank}>
              Rank {each.rank}, at {placeOf(each)}
            </option>
          ))}
        </select>
      )}
      <p>
        Rank {stopped.rank} on {stopped.node} is stopped at{" "}
        <FileLink file={stopped.file} line={stopped.line}>
          {placeOf(stopped)}
        </FileLink>
        , in {stopped.function}.
      </p>
      <Prompt job={job.id} stopped={stopped} transcript={transcript} />
    </div>
  );
}

const placeOf = ({ file, line }: StoppedRank) => `${file.split("/").at(-1)}:${line}`;

function Prompt(props: {
  job: number;
  stopped: StoppedRank;
  transcript: Map<number, [string, string]>;
}) {
  const { store } = useViewContext();
  const { job, stopped, transcript } = props;
  const screen = useRef<HTMLPreElement>(null);
  const [typed, setTyped] = useState("");
  const [error, setError] = useState<string | null>(null);
  const earlier = useRef({ lines: [] as string[], back: 0 });
  const text = [...transcript.values()].flat().join("");
  const isBusy = !stopped.prompt || transcript.get(stopped.number)?.[1] !== "";

  useLayoutEffect(() => screen.current?.scrollTo({ top: screen.current.scrollHeight }), [text]);

  async function send(line: string) {
    const { session } = store.subscription;
    const { rank, number, output, prompt } = stopped;
    if (!session || isBusy) return;
    transcript.set(number, [output, `${prompt}${line}\n`]);
    earlier.current = { lines: [...earlier.current.lines, line], back: 0 };
    setTyped("");
    const outcome = await store.request({ "@": "Debug", session, job, rank, number, line });
    if (outcome.error) transcript.set(number, [output, ""]);
    setError(outcome.error);
  }

  function recall(event: KeyboardEvent) {
    const step = { ArrowUp: 1, ArrowDown: -1 }[event.key];
    if (!step) return;
    event.preventDefault();
    const { lines, back } = earlier.current;
    earlier.current.back = Math.max(0, Math.min(lines.length, back + step));
    setTyped(lines[lines.length - earlier.current.back] ?? "");
  }

  function submit(event: Event) {
    event.preventDefault();
    void send(typed);
  }

  return (
    <>
      <pre ref={screen} tabIndex={0} role="log" aria-label="The debugger's output">
        {text}
      </pre>
      <form class="cs-line" aria-busy={isBusy} onSubmit={submit}>
        <code>{isBusy ? "…" : stopped.prompt}</code>
        <input
          class="cs-name"
          aria-label="Debugger command"
          placeholder="p loss"
          autocomplete="off"
          spellcheck={false}
          value={typed}
          onInput={(event) => setTyped(event.currentTarget.value)}
          onKeyDown={recall}
        />
      </form>
      {error && <Note level="error">{error}</Note>}
      <div class="cs-buttons">
        {Object.entries(BUTTONS).map(([label, line]) => (
          <button key={label} type="button" class="cs-link" onClick={() => void send(line)}>
            {label}
          </button>
        ))}
      </div>
    </>
  );
}
