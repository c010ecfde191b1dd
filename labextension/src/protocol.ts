// Generated from frontends/jupyter/views/messages.py by `python -m tests.protocol`.

export interface Target {
  name: string;
  id: string;
}

export interface CurvesSubscription {
  jobs: number[];
  points: number;
  window: [number, number] | null;
  last: number | null;
  only: string | null;
}

export interface LogsSubscription {
  job: number | null;
  ranks: string;
  node: string;
  search: string;
}

export interface Subscription {
  "@": "Subscription";
  listing: boolean;
  session: Target | null;
  job: number | null;
  curves: CurvesSubscription | null;
  logs: LogsSubscription | null;
}

export interface Action {
  "@": "Action";
  id: number;
  clicked: number;
  session: Target;
  verb: "kill" | "restart" | "scale" | "pause" | "resume" | "cancel" | "stop";
  subject: string;
}

export interface Start {
  "@": "Start";
  id: number;
  clicked: number;
  choice: string;
  fields: Record<string, string>;
}

export interface AskOffers {
  "@": "AskOffers";
  id: number;
  clicked: number;
  choice: string;
  fields: Record<string, string>;
}

export interface AskRunForm {
  "@": "AskRunForm";
  id: number;
  clicked: number;
  session: Target;
  like: number | null;
}

export interface RunScript {
  "@": "RunScript";
  id: number;
  clicked: number;
  session: Target;
  like: number | null;
  fields: Record<string, string>;
}

export interface RecordProfile {
  "@": "RecordProfile";
  id: number;
  clicked: number;
  session: Target;
  job: number;
  steps: string;
}

export interface Debug {
  "@": "Debug";
  id: number;
  clicked: number;
  session: Target;
  job: number;
  rank: number;
  number: number;
  line: string;
}

export interface Reply {
  "@": "Reply";
  id: number;
  text: string | null;
}

export interface ServerTime {
  "@": "ServerTime";
  time: number;
  roots: string[];
}

export interface ListedSession {
  session: Target;
  provider: string;
  live: boolean;
}

export interface Field {
  name: string;
  label: string;
  hint: string;
  kind: "text" | "number" | "switch" | "choice";
  main: boolean;
  help: string;
  checked: boolean;
  value: string;
  suggestions: string[];
}

export interface Choice {
  name: string;
  title: string;
  fields: Field[];
  has_offers: boolean;
}

export interface Listing {
  "@": "Listing";
  sessions: ListedSession[];
  choices: Choice[];
  problem: string | null;
  program: string;
}

export interface NodeRow {
  node: string;
  state: "requested" | "booting" | "ready" | "spare" | "unreachable" | "draining" | "releasing";
  host: string | null;
  detail: string;
  hardware: string;
  blamed: boolean;
  job: number | null;
  ranks: string;
}

export interface Nodes {
  "@": "Nodes";
  session: string;
  rows: NodeRow[];
}

export interface JobRow {
  id: number;
  name: string;
  args: string;
  state: "pending" | "running" | "recovering" | "waiting" | "paused" | "succeeded" | "failed" | "cancelled";
  queue_position: number | null;
  step: number | null;
  values: [string, string][];
  began: number | null;
  ended: number | null;
}

export interface Jobs {
  "@": "Jobs";
  session: string;
  rows: JobRow[];
}

export interface Trouble {
  level: "error" | "warning";
  sentence: string;
}

export interface StoppedRank {
  rank: number;
  node: string;
  number: number;
  file: string;
  line: number;
  function: string;
  prompt: string;
  output: string;
}

export interface JobSummary {
  id: number;
  name: string;
  args: string;
  state: "pending" | "running" | "recovering" | "waiting" | "paused" | "succeeded" | "failed" | "cancelled";
  queue_position: number | null;
  step: number | null;
  values: [string, string][];
  began: number | null;
  ended: number | null;
  attempt: number;
  elastic: boolean;
  pause_wanted: boolean;
  reason: string;
  nodes: string[];
  breakpoints: StoppedRank[];
  total_steps: number | null;
  seconds_left: number | null;
  checkpoint_step: number | null;
  checkpoint_age: number | null;
  earlier: string;
  evidence: string;
}

export interface ServiceView {
  title: string;
  state: "starting" | "ready" | "failed";
  size: string;
  reason: string;
  usage: string[];
  warning: string;
  dashboard: string;
  on_kill: string;
}

export interface Overview {
  "@": "Overview";
  session: string;
  provider: string;
  state: "starting" | "ready" | "changing" | "stopping" | "stopped" | "unreachable";
  wanted_nodes: number;
  live_ranks: number;
  wanted_ranks: number | null;
  seconds_left: number | null;
  trouble: Trouble | null;
  job: JobSummary | null;
  running: JobSummary[];
  has_cells: boolean;
  ranks: [number, string, string, number | null, number | null, number | null, number | null, string][];
  cost: string;
  services: ServiceView[];
}

export interface EventRow {
  time: number;
  kind: string;
  node: string | null;
  message: string;
  routine: boolean;
  took: number | null;
}

export interface Events {
  "@": "Events";
  session: string;
  fresh: boolean;
  rows: EventRow[];
}

export interface Spread {
  count: number;
  low: number;
  median: number;
  high: number;
  ranks: Record<string, number>;
}

export interface Point {
  time: number;
  step: number | null;
  readings: number;
  mean: number | null;
  least: number | null;
  most: number | null;
  not_finite: boolean;
  spread: Spread | null;
}

export interface Curve {
  job: number;
  name: string;
  points: Point[];
  level: number;
  settled: number;
  kept: number;
}

export interface Metric {
  name: string;
  title: string;
  unit: "percent" | "bytes" | "seconds" | "count";
  always_shown: boolean;
  noise: number;
  sampled: boolean;
  scope: string | null;
}

export interface Mark {
  job: number;
  time: number;
  kind: "kill" | "rescale" | "pause" | "resume" | "breakpoint" | "checkpoint";
}

export interface Curves {
  "@": "Curves";
  session: string;
  curves: Curve[];
  names: string[];
  metrics: Metric[];
  marks: Mark[] | null;
}

export interface LogRow {
  id: number;
  time: number;
  stream: string;
  ranks: string;
  node: string;
  repeats: number;
  text: string;
  lines: number;
}

export interface Logs {
  "@": "Logs";
  session: string;
  fresh: boolean;
  rows: LogRow[];
  unfinished: LogRow[];
  problem: string | null;
  lines: number;
  has_more: boolean;
}

export interface Summary {
  "@": "Summary";
  session: string;
  text: string;
  html: string;
}

export interface Unavailable {
  "@": "Unavailable";
  session: string;
  message: string;
  unknown: boolean;
}

export interface Offer {
  kind: string;
  name: string;
  setting: string;
  value: string;
  limits: string;
  notes: string;
  idle_nodes: number | null;
  nodes: number | null;
}

export interface ProfileRow {
  rank: number;
  name: string;
  device: string;
  calls: number;
  self_ms: number;
  total_ms: number;
  percent: number;
}

export interface ProfileResult {
  steps: number;
  rows: ProfileRow[];
  trace: string;
  key: string;
}

export interface Outcome {
  "@": "Outcome";
  id: number;
  error: string | null;
  field: string | null;
  started: Target | null;
  offers: Offer[];
  fields: Field[];
  job: number | null;
  profile: ProfileResult | null;
}

export interface LoginPrompt {
  "@": "LoginPrompt";
  id: number;
  prompt: string;
}

export type FromPage = Subscription | Action | Start | AskOffers | AskRunForm | RunScript | RecordProfile | Debug | Reply;
export type ToPage = ServerTime | Listing | Nodes | Jobs | Overview | Events | Curves | Logs | Summary | Unavailable | Outcome | LoginPrompt;
