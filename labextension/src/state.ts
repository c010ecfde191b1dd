import type * as p from "./protocol";

const KEPT_EVENTS = 1000;
const KEPT_LOG_ROWS = 1000;

/** What the page knows of the session that it watches. */
export interface SessionState {
  overview?: p.Overview;
  nodes: p.NodeRow[];
  jobs: p.JobRow[];
  events: p.EventRow[];
  curves?: p.Curves & { marks: p.Mark[] };
  logs?: p.Logs;
  summary?: p.Summary;
  unavailable?: p.Unavailable;
}

export const NOTHING_YET: SessionState = { nodes: [], jobs: [], events: [] };

export type SessionMessage = Extract<p.ToPage, { session: string }>;

export function apply(state: SessionState, message: SessionMessage): SessionState {
  switch (message["@"]) {
    case "Overview":
      return { ...state, overview: message, unavailable: undefined };
    case "Nodes":
      return { ...state, nodes: message.rows };
    case "Jobs":
      return { ...state, jobs: message.rows };
    case "Events": {
      const events = [...(message.fresh ? [] : state.events), ...message.rows];
      return { ...state, events: events.slice(-KEPT_EVENTS) };
    }
    case "Curves": {
      const curves = message.curves.map((curve) => continued(state.curves?.curves ?? [], curve));
      const marks = message.marks ?? state.curves?.marks ?? [];
      return { ...state, curves: { ...message, curves, marks } };
    }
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

function continued(known: p.Curve[], news: p.Curve): p.Curve {
  const before = known.find(({ job, name }) => job === news.job && name === news.name);
  return { ...news, points: [...(before?.points.slice(0, news.kept) ?? []), ...news.points] };
}

function withRows(known: p.LogRow[], news: p.LogRow[]): p.LogRow[] {
  const rows = new Map(known.map((row) => [row.id, row]));
  for (const row of news) rows.set(row.id, row);
  return [...rows.values()].slice(-KEPT_LOG_ROWS);
}
