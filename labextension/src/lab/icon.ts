import { LabIcon } from "@jupyterlab/ui-components";

export const icon = new LabIcon({
  name: "clustersession:nodes",
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24" width="16">
    <g class="jp-icon3 jp-icon-selectable" fill="#616161">
      <rect x="8.5" y="2" width="7" height="7" rx="1"/>
      <rect x="2" y="15" width="7" height="7" rx="1"/>
      <rect x="15" y="15" width="7" height="7" rx="1"/>
      <path d="M11 9h2v2h6.5v4h-2v-2h-11v2h-2v-4H11z"/>
    </g>
  </svg>`,
});
