import type * as p from "./protocol";
import { apply, NOTHING_YET, type SessionState } from "./state";
import type { Connect, Transport } from "./transports";

const STALE_SECONDS = 4;
const RENEW_SECONDS = 15;

type Unsent<Message> = Message extends { clicked: number }
  ? Omit<Message, "id" | "clicked">
  : never;
type Request = Unsent<p.FromPage>;

const seconds = () => Date.now() / 1000;

/** One view's connection to the server or the kernel, and the state that it has received. */
export class Store {
  listing?: p.Listing;
  session: SessionState = NOTHING_YET;
  subscription: p.Subscription = {
    "@": "Subscription",
    listing: false,
    session: null,
    job: null,
    curves: null,
    logs: null,
  };
  connected = false;
  /** The ways to spell the folder that Jupyter serves. */
  roots: string[] = [];
  ask: (prompt: string) => Promise<string | null> = async () => null;

  private readonly listeners = new Set<() => void>();
  private readonly waiting = new Map<number, (outcome: p.Outcome) => void>();
  private readonly timer: ReturnType<typeof setInterval>;
  private transport: Transport;
  private hidden = false;
  private requests = 0;
  private clockAhead = 0; // seconds by which the other end's clock is ahead of ours
  private receivedAt = seconds();
  private updatedAt = seconds();
  private subscribedAt = 0;

  constructor(connect: Connect) {
    this.transport = this.open(connect);
    this.timer = setInterval(() => this.tick(), 1000);
  }

  /** For how many seconds what is shown has been out of date, or 0. */
  get staleFor(): number {
    const changing = this.session.overview && this.session.overview.state !== "stopped";
    const age = seconds() - (changing ? this.updatedAt : this.receivedAt);
    const lost = !this.connected && (this.listing ?? this.session.overview) !== undefined;
    return age > STALE_SECONDS || lost ? Math.max(1, age) : 0;
  }

  subscribe(listener: () => void): () => void {
    this.listeners.add(listener);
    return () => this.listeners.delete(listener);
  }

  updateSubscription(changes: Partial<p.Subscription>): void {
    const subscription = { ...this.subscription, ...changes };
    if (JSON.stringify(subscription) === JSON.stringify(this.subscription)) return;
    if (subscription.session?.id !== this.subscription.session?.id) this.session = NOTHING_YET;
    this.subscription = subscription;
    this.sendSubscription();
    this.changed();
  }

  /** A hidden view unsubscribes, so that it costs nothing. */
  setHidden(hidden: boolean): void {
    if (hidden === this.hidden) return;
    this.hidden = hidden;
    this.receivedAt = this.updatedAt = seconds() - STALE_SECONDS / 2; // Allow time for an answer.
    this.sendSubscription();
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

  /** For a view that has only just been opened, and is to act at once. */
  whenConnected(): Promise<void> {
    return new Promise((resolve) => {
      const look = () => this.session.overview && (unsubscribe(), resolve());
      const unsubscribe = this.subscribe(look);
      look();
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
      opened: () => this.sendSubscription(),
      received: (message) => this.receive(message),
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

  private receive(message: p.ToPage): void {
    this.connected = true;
    this.receivedAt = seconds();
    switch (message["@"]) {
      case "ServerTime":
        this.clockAhead = message.time - seconds();
        this.roots = message.roots;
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
        if (message.session !== this.subscription.session?.id) return;
        if (message["@"] === "Overview") this.updatedAt = seconds();
        this.session = apply(this.session, message);
    }
    this.changed();
  }

  private sendSubscription(): void {
    this.subscribedAt = seconds();
    this.transport.send(
      this.hidden ? { ...this.subscription, listing: false, session: null } : this.subscription,
    );
  }

  private tick(): void {
    if (seconds() - this.subscribedAt > RENEW_SECONDS) this.sendSubscription();
    if (this.staleFor && !this.hidden) this.changed();
  }

  private changed(): void {
    for (const listener of this.listeners) listener();
  }
}

function failed(error: string): p.Outcome {
  const nothing = { field: null, started: null, offers: [], fields: [], job: null, profile: null };
  return { "@": "Outcome", id: 0, error, ...nothing };
}
