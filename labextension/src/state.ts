import type * as p from "./protocol";

const KEPT_EVENTS = 1000;
const KEPT_LOG_ROWS = 1000;

/** What the page knows of the session that it watches. */
export interface SessionState {
  overview?: p.Overview;
  nodes: p.NodeRow[];
  events: p.EventRow[];
  points?: p.Point[];
  metrics?: p.Metric[];
  logs?: p.Logs;
  summary?: p.Summary;
  unavailable?: p.Unavailable;
}

export const NOTHING_YET: SessionState = { nodes: [], events: [] };

export type SessionMessage = Extract<p.ToPage, { session: string }>;

export function apply(state: SessionState, message: SessionMessage): SessionState {
  switch (message["@"]) {
    case "Overview":
      return { ...state, overview: message, unavailable: undefined };
    case "Nodes":
      return { ...state, nodes: message.rows };
    case "Events": {
      const events = [...(message.fresh ? [] : state.events), ...message.rows];
      return { ...state, events: events.slice(-KEPT_EVENTS) };
    }
    case "Points":
      return {
        ...state,
        metrics: message.fresh ? message.metrics : state.metrics,
        points: [...(message.fresh ? [] : (state.points ?? [])), ...message.points],
      };
    case "Logs": {
      const known = message.fresh ? [] : (state.logs?.rows ?? []);
      return { ...state, logs: { ...message, rows: withRows(known, message.rows) } };
    }
    case "Summary":
      return { ...state, summary: message };
    case "Unavailable":
      return { ...state, unavailable: message };
  }
}

function withRows(known: p.LogRow[], news: p.LogRow[]): p.LogRow[] {
  const rows = new Map(known.map((row) => [row.id, row]));
  for (const row of news) rows.set(row.id, row);
  return [...rows.values()].slice(-KEPT_LOG_ROWS);
}
