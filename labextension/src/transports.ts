import type { FromPage, ToPage } from "./protocol";

export interface Listener {
  /** The other end is new, and knows nothing of this page. */
  opened(): void;
  received(message: ToPage): void;
  lost(): void;
}

export interface Transport {
  /** Whether it went out. Nothing is kept for later, so that no click acts late. */
  send(message: FromPage): boolean;
  close(): void;
}

export type Connect = (listener: Listener) => Transport;

const LONGEST_PAUSE_MS = 3000;

/** The server extension's address, if this page comes from a server that has it. */
export function socketAddress(): string | null {
  const config = JSON.parse(document.getElementById("jupyter-config-data")?.textContent ?? "{}");
  if (!config.clustersessionSocket) return null;
  const url = new URL(config.clustersessionSocket, config.wsUrl || location.href);
  url.protocol = url.protocol.replace("http", "ws");
  if (config.token && (url.host !== location.host || config.appendToken)) {
    url.searchParams.set("token", config.token);
  }
  return url.href;
}

export function overSocket(address: string): Connect {
  return (listener) => {
    let socket: WebSocket;
    let failures = 0;
    let timer: number | undefined;

    function open() {
      socket = new WebSocket(address);
      socket.onopen = () => listener.opened();
      socket.onmessage = (event) => {
        failures = 0;
        listener.received(JSON.parse(event.data));
      };
      socket.onclose = () => {
        listener.lost();
        timer = window.setTimeout(open, Math.min(LONGEST_PAUSE_MS, 200 * 2 ** failures++));
      };
    }

    open();
    return {
      send(message) {
        if (socket.readyState !== WebSocket.OPEN) return false;
        socket.send(JSON.stringify(message));
        return true;
      },
      close() {
        clearTimeout(timer);
        socket.onclose = socket.onmessage = null;
        socket.close();
      },
    };
  };
}

interface Envelope {
  page: string;
  text: string;
}

export interface WidgetChannel {
  send(content: object): void;
  on(event: "msg:custom", callback: (content: Envelope) => void): void;
  off(event: "msg:custom", callback: (content: Envelope) => void): void;
}

export function throughKernel(model: WidgetChannel): Connect {
  return (listener) => {
    const page = Math.random().toString(36).slice(2);
    const receive = (content: Envelope) => {
      if (content.page === page) listener.received(JSON.parse(content.text));
    };
    const post = (content: object) => {
      try {
        model.send({ page, ...content });
        return true;
      } catch {
        return false; // its kernel is gone
      }
    };
    model.on("msg:custom", receive);
    queueMicrotask(() => listener.opened());
    return {
      send: (message) => post({ message }),
      close() {
        model.off("msg:custom", receive);
        post({});
      },
    };
  };
}
