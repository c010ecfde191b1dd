import { counted } from "./format";
import type { Action, Overview } from "./protocol";
import type { Store } from "./store";
import type { Confirmation, Host } from "./context";

const FEW = 4; // a jump by more may be a slip of the finger

export const hasEnded = (state: string) => ["succeeded", "failed", "cancelled"].includes(state);

/** Returns the error, or null if the action was done or the user went back. */
export async function perform(store: Store, host: Host, verb: Action["verb"], subject: string) {
  const [{ session }, { overview }] = [store.subscription, store.session];
  if (!session || !overview) return null;
  const question = confirmationFor({ verb, subject, session }, overview);
  if (question && !(await host.confirm(question))) return null;
  return (await store.request({ "@": "Action", verb, subject, session })).error;
}

/** What a destructive action affects, or null for one that is not. */
export function confirmationFor(
  { verb, subject, session }: Pick<Action, "verb" | "subject" | "session">,
  overview: Overview,
): Confirmation | null {
  const job = overview.running;
  const jobName = job ? `Job ${job.id} (${job.name})` : "";
  const onKill = overview.services.find((service) => service.on_kill)?.on_kill;
  const effect = !job
    ? ""
    : job.elastic
      ? ` ${jobName} goes on with the other ranks.`
      : onKill
        ? ` ${onKill}`
        : ` ${jobName} is stopped, and starts again if it is a script.`;
  const ranks = overview.ranks.filter((rank) => rank[1] === subject && rank[2] !== "failed");
  const named = ranks.length > 4 ? counted(ranks.length, "rank") : ranksInWords(ranks);
  const withRanks = ranks.length ? `, with ${named} and any variables there` : "";
  const last = job && overview.wanted_nodes === 1 ? ` It is the last node of ${jobName}.` : effect;
  switch (verb) {
    case "kill": {
      const left = counted(overview.wanted_nodes - 1, "node");
      const body = `${subject} ends now${withRanks}. Session ${session.name} keeps ${left}.${last}`;
      return { title: `Kill ${subject} of session ${session.name}?`, body, verb: "Kill" };
    }
    case "restart": {
      const body = `The processes of ${subject} end${withRanks}, and new ones start.${last}`;
      return { title: `Restart ${subject} of session ${session.name}?`, body, verb: "Restart" };
    }
    case "scale": {
      if (!/^\d+$/.test(subject)) return null; // it is refused, with the reason
      if (Number(subject) > 2 * overview.wanted_nodes + FEW) {
        const body = `Session ${session.name} has ${counted(overview.wanted_nodes, "node")} now.`;
        return {
          title: `Scale session ${session.name} up to ${subject} nodes?`,
          body,
          verb: "Scale up",
        };
      }
      const fewer = overview.wanted_nodes - Number(subject);
      const then =
        job && subject === "0" ? ` ${jobName} waits until there are nodes again.` : effect;
      const body = `Session ${session.name} releases ${counted(fewer, "node")}, the newest first.${then}`;
      const title = `Scale session ${session.name} down to ${counted(Number(subject), "node")}?`;
      return fewer > 0 ? { title, body, verb: "Scale down" } : null;
    }
    case "cancel":
      return {
        title: `Cancel job ${subject} of session ${session.name}?`,
        body: `${jobName} ends on ${counted(overview.live_ranks, "rank")}. The nodes stay.`,
        verb: "Cancel job",
      };
    case "stop": {
      const cancelled = job ? ` ${jobName} is cancelled.` : "";
      const body = `It releases ${counted(overview.wanted_nodes, "node")}.${cancelled} Its history stays.`;
      return { title: `Stop session ${session.name}?`, body, verb: "Stop" };
    }
    default:
      return null;
  }
}

function ranksInWords(ranks: Overview["ranks"]): string {
  const names = ranks.map((rank) => rank[7] || rank[0]).join(", ");
  return ranks.some((r) => r[7]) ? names : `${ranks.length === 1 ? "rank" : "ranks"} ${names}`;
}
