/** What a chart has besides its lines: the extremes under them, and signs for what happened. */
import type uPlot from "uplot";
import type { Extent, Sign } from "../series";

const ROOM_FOR_A_SIGN = 9;

/** Where two collide, the earlier kind is drawn. */
export const SIGNS = [
  { kind: "nan", title: "not finite", glyph: "●", colour: "--cs-bad" },
  { kind: "kill", title: "kill or loss", glyph: "✕", colour: "--cs-bad" },
  { kind: "rescale", title: "rescale", glyph: "▲", colour: "--cs-good" },
  { kind: "pause", title: "pause", glyph: "‖", colour: "--cs-dim" },
  { kind: "breakpoint", title: "breakpoint", glyph: "‖", colour: "--cs-busy" },
  { kind: "checkpoint", title: "checkpoint", glyph: "◆", colour: "--cs-dim" },
];

export function paintExtents(plot: uPlot, extents: Extent[]): void {
  const { ctx: pen, bbox: box } = plot;
  const floor = plot.scales.y?.min ?? 0; // A log scale has no place for what is below it.
  const y = (value: number) => plot.valToPos(Math.max(floor, value), "y", true);
  pen.save();
  pen.beginPath();
  pen.rect(box.left, box.top, box.width, box.height);
  pen.clip();
  pen.globalAlpha = extents.length > 4 ? 0.2 : 0.35;
  for (const { colour, bars } of extents) {
    pen.strokeStyle = colour;
    pen.lineWidth = Math.max(1.5, Math.min(3, box.width / devicePixelRatio / bars.length));
    pen.lineWidth *= devicePixelRatio;
    pen.lineCap = "round";
    pen.beginPath();
    for (const { x, least, most } of bars) {
      const across = plot.valToPos(x, "x", true);
      pen.moveTo(across, y(least));
      pen.lineTo(across, y(most));
    }
    pen.stroke();
  }
  pen.restore();
}

export function paintSigns(plot: uPlot, signs: Sign[], theme: (name: string) => string): void {
  const { ctx: pen, bbox: box } = plot;
  const ratio = devicePixelRatio;
  const taken: number[] = [];
  pen.save();
  pen.textAlign = "center";
  for (const { kind, glyph, colour } of SIGNS) {
    pen.fillStyle = theme(colour);
    for (const sign of signs.filter((each) => each.kind === kind)) {
      const x = plot.valToPos(sign.x, "x", true);
      if (x < box.left - 1 || x > box.left + box.width + 1) continue;
      if (sign.y !== undefined) {
        const y = plot.valToPos(sign.y, "y", true);
        Object.assign(pen, { font: `bold ${13 * ratio}px sans-serif`, textBaseline: "middle" });
        Object.assign(pen, { strokeStyle: theme("--cs-paper"), lineWidth: 3 * ratio });
        pen.setLineDash([]);
        pen.strokeText(glyph, x, y);
        pen.fillText(glyph, x, y);
      } else if (!taken.some((other) => Math.abs(other - x) < ROOM_FOR_A_SIGN * ratio)) {
        taken.push(x);
        Object.assign(pen, { font: `${9 * ratio}px sans-serif`, textBaseline: "bottom" });
        pen.fillText(glyph, x, box.top);
        if (kind === "checkpoint" || kind === "nan") continue;
        Object.assign(pen, { strokeStyle: theme(colour), lineWidth: ratio });
        pen.setLineDash([2 * ratio, 3 * ratio]);
        pen.beginPath();
        pen.moveTo(x, box.top);
        pen.lineTo(x, box.top + box.height);
        pen.stroke();
      }
    }
  }
  pen.restore();
}
