import { afterEach, beforeEach, expect, test, vi } from "vitest";
import type { FromPage, LogRow, Logs } from "../src/protocol";
import { Store } from "../src/store";
import type { Listener } from "../src/transports";

const session = { name: "demo", id: "a" };
const kill = { "@": "Action", verb: "kill", subject: "node-0", session } as const;
let sent: FromPage[], line: Listener, store: Store, open: boolean;

function logs(fresh: boolean, ids: number[], text = "old", of = "a"): Logs {
  const row = { time: 0, stream: "stdout", ranks: "0", node: "", repeats: 1, text, lines: 1 };
  const rows = ids.map((id): LogRow => ({ ...row, id }));
  return {
    "@": "Logs",
    session: of,
    fresh,
    rows,
    unfinished: [],
    problem: null,
    lines: 0,
    has_more: false,
  };
}

beforeEach(() => {
  vi.useFakeTimers({ now: 1000_000 });
  [sent, open] = [[], true];
  store = new Store((listener) => {
    line = listener;
    return { send: (message) => open && sent.push(message) > 0, close: () => undefined };
  });
  store.updateSubscription({ session });
});
afterEach(() => store.close());

test("a click is dated by the other end's clock", () => {
  line.received({ "@": "ServerTime", time: 50, roots: [] });
  vi.advanceTimersByTime(2000);
  void store.request(kill);
  expect(sent.at(-1)).toMatchObject({ clicked: 52 });
});

test("a click without a connection is not sent later", async () => {
  open = false;
  expect((await store.request(kill)).error).toContain("nothing was done");
  open = true;
  line.opened();
  expect(sent.map((message) => message["@"])).toEqual(["Subscription", "Subscription"]);
});

test("silence makes it stale, and a word fresh again", () => {
  vi.advanceTimersByTime(9000);
  expect(store.staleFor).toBe(9);
  line.received({ "@": "ServerTime", time: 0, roots: [] });
  expect(store.staleFor).toBe(0);
});

test("log rows are replaced by id, bounded, and of this session only", () => {
  line.received(logs(true, [...Array(5000).keys()]));
  line.received(logs(false, [4998, 5000], "new"));
  line.received(logs(true, [1], "another's", "b"));
  const rows = store.session.logs?.rows ?? [];
  expect(rows).toHaveLength(1000);
  expect(rows.slice(-3).map(({ text }) => text)).toEqual(["new", "old", "new"]);
});

test("a curve goes on from the points that the page has kept", () => {
  const figures = { step: 0, readings: 1, mean: 1, least: 1, most: 1, not_finite: false };
  for (const [kept, times] of [
    [0, [1, 2, 3]],
    [2, [4, 5]],
  ] as const) {
    const points = times.map((time) => ({ ...figures, time, spread: null }));
    const curves = [{ job: 1, name: "loss", points, level: 0, settled: 0, kept }];
    const marks = kept ? null : [{ job: 1, time: 1, kind: "kill" as const }];
    line.received({ "@": "Curves", session: "a", curves, names: [], metrics: [], marks });
  }
  expect(store.session.curves?.curves[0]?.points.map(({ time }) => time)).toEqual([1, 2, 4, 5]);
  expect(store.session.curves?.marks).toHaveLength(1);
});
