import type { ComponentChildren } from "preact";

const ICONS = {
  add: "M8 3v10M3 8h10",
  remove: "M3 8h10",
  kill: "M4 4l8 8M12 4l-8 8",
  restart: "M12.8 9.5a5 5 0 1 1-1.3-5L13 6M13 2.5V6H9.5",
  logs: "M3 4h10M3 8h10M3 12h6",
  terminal: "M3 4l4 4-4 4M8.5 12H13",
  pause: "M5.5 3.5v9M10.5 3.5v9",
  resume: "M5 3.5v9l7.5-4.5z",
  stop: "M4 4h8v8H4z",
  power: "M8 2v6M4.8 4.3a5 5 0 1 0 6.4 0",
  charts: "M2.5 2.5v11h11M5 10l2.5-3.5 2 2L13 4",
  compare: "M2 4c4 0 3 8 12 8M2 9c5 0 5-5 12-5",
  profile: "M8 14a5 5 0 1 0 0-10 5 5 0 0 0 0 10zM8 9l2-2M6.5 1.8h3",
  cell: "M5.5 4.5L2 8l3.5 3.5M10.5 4.5L14 8l-3.5 3.5",
};

export function IconButton(props: {
  icon: keyof typeof ICONS;
  label: string;
  onClick: () => void;
  disabled?: boolean;
  danger?: boolean;
}) {
  return (
    <button
      type="button"
      class={props.danger ? "cs-icon cs-danger" : "cs-icon"}
      aria-label={props.label}
      title={props.label}
      disabled={props.disabled}
      onClick={props.onClick}
    >
      <svg viewBox="0 0 16 16" aria-hidden="true">
        <path d={ICONS[props.icon]} />
      </svg>
    </button>
  );
}

export function Section(props: {
  title: string;
  tools?: ComponentChildren;
  children: ComponentChildren;
}) {
  return (
    <section class="cs-section" aria-label={props.title}>
      <header>
        <h2>{props.title}</h2>
        {props.tools}
      </header>
      {props.children}
    </section>
  );
}

export type Tone = "good" | "busy" | "bad" | "quiet";

const TONES: Record<string, Tone> = {
  ...Object.fromEntries(["ready", "running", "succeeded"].map((state) => [state, "good"])),
  ...Object.fromEntries(["failed", "unreachable", "silent", "hung"].map((state) => [state, "bad"])),
  ...Object.fromEntries(["stopped", "cancelled", "idle", "paused"].map((s) => [s, "quiet"])),
};

export const toneOf = (state: string): Tone => TONES[state] ?? "busy";

export function StateWord({ state }: { state: string }) {
  return <span class={`cs-state cs-${toneOf(state)}`}>{state}</span>;
}

export function Note(props: { level: "error" | "warning"; children: ComponentChildren }) {
  return (
    <div class={`cs-note cs-${props.level}`} role={props.level === "error" ? "alert" : "status"}>
      {props.children}
    </div>
  );
}

export function Hint({ children }: { children: ComponentChildren }) {
  return <p class="cs-hint">{children}</p>;
}

export function Check(props: { label: string; checked: boolean; onChange(on: boolean): void }) {
  return (
    <label class="cs-check">
      <input
        type="checkbox"
        checked={props.checked}
        onChange={(event) => props.onChange(event.currentTarget.checked)}
      />
      {props.label}
    </label>
  );
}
