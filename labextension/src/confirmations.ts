import { counted } from "./format";
import type { Action, NodeRow, Overview } from "./protocol";
import type { Store } from "./store";
import type { Confirmation, Host } from "./context";

const FEW = 4; // a jump by more may be a slip of the finger

export const hasEnded = (state: string) => ["succeeded", "failed", "cancelled"].includes(state);

/** Returns the error, or null if the action was done or the user went back. */
export async function perform(store: Store, host: Host, verb: Action["verb"], subject: string) {
  const [{ session }, { overview, nodes }] = [store.subscription, store.session];
  if (!session || !overview) return null;
  const question = confirmationFor({ verb, subject, session }, overview, nodes);
  if (question && !(await host.confirm(question))) return null;
  return (await store.request({ "@": "Action", verb, subject, session })).error;
}

/** What a destructive action affects, or null for one that is not. */
export function confirmationFor(
  { verb, subject, session }: Pick<Action, "verb" | "subject" | "session">,
  overview: Overview,
  nodes: NodeRow[],
): Confirmation | null {
  const { running } = overview;
  const node = nodes.find((each) => each.node === subject);
  const job = node ? running.find(({ id }) => id === node.job) : running.length === 1 && running[0];
  const jobName = job ? nameOf(job) : "";
  const onKill = overview.services.find((service) => service.on_kill)?.on_kill;
  const effect = !job
    ? ""
    : job.elastic
      ? ` ${jobName} goes on with the other ranks.`
      : onKill
        ? ` ${onKill}`
        : ` ${jobName} is stopped, and starts again if it is a script.`;
  const withRanks = node?.ranks ? `, with ${node.ranks} and any variables there` : "";
  const last = job && job.nodes.length === 1 ? ` It is the last node of ${jobName}.` : effect;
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
        running.length > 1
          ? " The jobs on them lose those nodes."
          : job && subject === "0"
            ? ` ${jobName} waits until there are nodes again.`
            : effect;
      const body = `Session ${session.name} releases ${counted(fewer, "node")}, the newest first.${then}`;
      const title = `Scale session ${session.name} down to ${counted(Number(subject), "node")}?`;
      return fewer > 0 ? { title, body, verb: "Scale down" } : null;
    }
    case "cancel": {
      const own = running.find(({ id }) => String(id) === subject);
      const body = own
        ? `${nameOf(own)} ends on ${counted(own.nodes.length, "node")}. The nodes stay.`
        : "It leaves the queue.";
      const title = `Cancel job ${subject} of session ${session.name}?`;
      return { title, body, verb: "Cancel job" };
    }
    case "stop": {
      const cancelled = running.map((each) => ` ${nameOf(each)} is cancelled.`).join("");
      const body = `It releases ${counted(overview.wanted_nodes, "node")}.${cancelled} Its history stays.`;
      return { title: `Stop session ${session.name}?`, body, verb: "Stop" };
    }
    default:
      return null;
  }
}

const nameOf = ({ id, name }: { id: number; name: string }) => `Job ${id} (${name})`;
