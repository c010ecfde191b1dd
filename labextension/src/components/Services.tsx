import type { ServiceView } from "../protocol";
import { Hint, Section, StateWord } from "./basics";

export function Services({ services }: { services: ServiceView[] }) {
  return (
    <>
      {services.map((service) => (
        <Service key={service.title} service={service} />
      ))}
    </>
  );
}

function Service({ service }: { service: ServiceView }) {
  const link = service.dashboard && (
    <a href={service.dashboard} target="_blank" rel="noreferrer">
      {service.title}'s dashboard
    </a>
  );
  return (
    <Section title={service.title} tools={link}>
      <p class="cs-facts">
        <StateWord state={service.state} />
        {service.usage.map((part) => (
          <span key={part}>{part}</span>
        ))}
      </p>
      <Hint>{service.reason.split("\n")[0] || service.size}</Hint>
    </Section>
  );
}
