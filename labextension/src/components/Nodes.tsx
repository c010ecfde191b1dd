import { useRef, useState } from "preact/hooks";
import type { NodeRow } from "../protocol";
import { Hint, IconButton, Section, StateWord } from "./basics";
import type { Controls } from "./controls";

interface Props {
  nodes: NodeRow[];
  wanted: number;
  controls: Controls;
  /** How many are listed until the user asks for all. */
  first: number;
  showLogs: (node: string, job?: number) => void;
  openTerminal?: (node: string) => void;
}

export function Nodes({ nodes, wanted, controls, first, showLogs, openTerminal }: Props) {
  const [all, showAll] = useState(false);
  const list = useRef<HTMLUListElement>(null);

  async function kill(node: string) {
    await controls.act("kill", node);
    list.current?.focus({ preventScroll: true }); // The focused button is about to be removed.
  }

  return (
    <Section title="Nodes" tools={<Stepper wanted={wanted} controls={controls} />}>
      {nodes.length === 0 && <Hint>There are none.</Hint>}
      <ul ref={list} class="cs-nodes" tabIndex={-1}>
        {nodes
          .slice(0, all ? undefined : first)
          .map(({ node, state, host, hardware, detail, blamed, job }) => {
            const going = controls.disabled || state === "releasing";
            return (
              <li key={node} data-node={node}>
                <div class="cs-line">
                  <strong class="cs-name">{node}</strong>
                  <IconButton
                    icon="logs"
                    label={`Logs of ${node}`}
                    onClick={() => showLogs(node, job ?? undefined)}
                  />
                  {openTerminal && (
                    <IconButton
                      icon="terminal"
                      label={`Terminal on ${node}`}
                      disabled={going || state !== "ready"}
                      onClick={() => openTerminal(node)}
                    />
                  )}
                  <IconButton
                    icon="restart"
                    label={`Restart ${node}`}
                    disabled={going}
                    onClick={() => controls.act("restart", node)}
                  />
                  <IconButton
                    icon="kill"
                    label={`Kill ${node}`}
                    danger
                    disabled={going}
                    onClick={() => kill(node)}
                  />
                </div>
                <p class="cs-facts cs-dim">
                  <StateWord state={state} />
                  {blamed && <span class="cs-blamed">the failure began here</span>}
                  {job && <span>job {job}</span>}
                  {host && <span>{host}</span>}
                  {hardware && <span>{hardware}</span>}
                </p>
                {detail && <Hint>{detail}</Hint>}
              </li>
            );
          })}
      </ul>
      {nodes.length > first && (
        <button type="button" class="cs-link" onClick={() => showAll(!all)}>
          {all ? "Show fewer" : `Show all ${nodes.length}`}
        </button>
      )}
    </Section>
  );
}

function Stepper({ wanted, controls }: { wanted: number; controls: Controls }) {
  const [typed, setTyped] = useState<string | null>(null);

  async function submit(event: Event) {
    event.preventDefault();
    if (typed !== null && typed.trim() !== String(wanted))
      await controls.act("scale", typed.trim());
    setTyped(null);
  }

  return (
    <form class="cs-stepper" onSubmit={submit}>
      <IconButton
        icon="remove"
        label="Remove a node"
        disabled={controls.disabled || wanted === 0}
        onClick={() => controls.act("scale", wanted - 1)}
      />
      <input
        aria-label="Number of nodes"
        title="Type a number, and press Enter"
        inputMode="numeric"
        value={typed ?? wanted}
        disabled={controls.disabled}
        onInput={(event) => setTyped(event.currentTarget.value)}
        onBlur={() => setTyped(null)}
      />
      <IconButton
        icon="add"
        label="Add a node"
        disabled={controls.disabled}
        onClick={() => controls.act("scale", wanted + 1)}
      />
    </form>
  );
}
