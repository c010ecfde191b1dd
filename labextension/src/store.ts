import type * as p from "./protocol";
import { apply, NOTHING_YET, type SessionState } from "./state";
import type { Connect, Transport } from "./transports";

const STALE_SECONDS = 4;
const RENEW_SECONDS = 15;

type Request = Omit<p.Act, "id" | "clicked"> | Omit<p.Start, "id" | "clicked">;

const seconds = () => Date.now() / 1000;

/** One view's conversation with the server or the kernel, and all that it has been told. */
export class Store {
  listing?: p.Listing;
  session: SessionState = NOTHING_YET;
  wish: p.Wish = {
    "@": "Wish",
    listing: false,
    session: null,
    job: null,
    trends: null,
    logs: null,
  };
  connected = false;
  ask: (prompt: string) => Promise<string | null> = async () => null;

  private readonly listeners = new Set<() => void>();
  private readonly waiting = new Map<number, (outcome: p.Outcome) => void>();
  private readonly timer: ReturnType<typeof setInterval>;
  private transport: Transport;
  private resting = false;
  private requests = 0;
  private clockAhead = 0; // the other end's, of ours
  private heardAt = seconds();
  private updatedAt = seconds();
  private wishedAt = 0;

  constructor(connect: Connect) {
    this.transport = this.open(connect);
    this.timer = setInterval(() => this.tick(), 1000);
  }

  /** For how many seconds what is shown has been out of date, or 0. */
  get staleFor(): number {
    const changing = this.session.overview && this.session.overview.state !== "stopped";
    const age = seconds() - (changing ? this.updatedAt : this.heardAt);
    const lost = !this.connected && (this.listing ?? this.session.overview) !== undefined;
    return age > STALE_SECONDS || lost ? Math.max(1, age) : 0;
  }

  subscribe(listener: () => void): () => void {
    this.listeners.add(listener);
    return () => this.listeners.delete(listener);
  }

  want(changes: Partial<p.Wish>): void {
    const wish = { ...this.wish, ...changes };
    if (JSON.stringify(wish) === JSON.stringify(this.wish)) return;
    if (wish.session?.id !== this.wish.session?.id) this.session = NOTHING_YET;
    this.wish = wish;
    this.sendWish();
    this.changed();
  }

  /** While nobody can see it, it costs nothing. */
  rest(resting: boolean): void {
    if (resting === this.resting) return;
    this.resting = resting;
    this.heardAt = this.updatedAt = seconds() - STALE_SECONDS / 2; // time for an answer
    this.sendWish();
  }

  request(request: Request): Promise<p.Outcome> {
    const id = ++this.requests;
    return new Promise((resolve) => {
      if (this.transport.send({ ...request, id, clicked: seconds() + this.clockAhead })) {
        this.waiting.set(id, resolve);
      } else {
        resolve(failed("There is no connection, so nothing was done."));
      }
    });
  }

  switchTo(connect: Connect): void {
    this.transport.close();
    this.session = NOTHING_YET;
    this.transport = this.open(connect);
  }

  close(): void {
    clearInterval(this.timer);
    this.transport.close();
  }

  private open(connect: Connect): Transport {
    return connect({
      opened: () => this.sendWish(),
      heard: (message) => this.hear(message),
      lost: () => {
        this.connected = false;
        for (const resolve of this.waiting.values()) {
          resolve(failed("The connection was lost; the events say whether it was done."));
        }
        this.waiting.clear();
        this.changed();
      },
    });
  }

  private hear(message: p.ToPage): void {
    this.connected = true;
    this.heardAt = seconds();
    switch (message["@"]) {
      case "Beat":
        this.clockAhead = message.time - seconds();
        return;
      case "Listing":
        this.listing = message;
        break;
      case "Outcome":
        this.waiting.get(message.id)?.(message);
        this.waiting.delete(message.id);
        return;
      case "LoginPrompt":
        void this.ask(message.prompt).then((text) =>
          this.transport.send({ "@": "Reply", id: message.id, text }),
        );
        return;
      default:
        if (message.session !== this.wish.session?.id) return;
        if (message["@"] === "Overview") this.updatedAt = seconds();
        this.session = apply(this.session, message);
    }
    this.changed();
  }

  private sendWish(): void {
    this.wishedAt = seconds();
    this.transport.send(this.resting ? { ...this.wish, listing: false, session: null } : this.wish);
  }

  private tick(): void {
    if (seconds() - this.wishedAt > RENEW_SECONDS) this.sendWish();
    if (this.staleFor && !this.resting) this.changed();
  }

  private changed(): void {
    for (const listener of this.listeners) listener();
  }
}

function failed(error: string): p.Outcome {
  return { "@": "Outcome", id: 0, error, field: null, started: null };
}
