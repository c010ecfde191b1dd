import type { RayCard } from "../protocol";
import { Hint, Section, StateWord } from "./basics";

export function Ray({ ray }: { ray: RayCard | null }) {
  if (!ray) return null;
  const link = ray.dashboard && (
    <a href={ray.dashboard} target="_blank" rel="noreferrer">
      Ray's dashboard
    </a>
  );
  return (
    <Section title="Ray" tools={link}>
      <p class="cs-facts">
        <StateWord state={ray.state} />
        {ray.usage.map((part) => (
          <span key={part}>{part}</span>
        ))}
      </p>
      <Hint>{ray.summary}</Hint>
    </Section>
  );
}
