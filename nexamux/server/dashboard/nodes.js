// A cluster's machines, those that are out of use included.

import { find, fromTemplate, setText, showList } from "./dom.js";
import { bytes, facts, printable, seconds } from "./format.js";

export function showNodes({ nodes }) {
  find("#nodes").hidden = !nodes.length;
  setText(find("#nodes-up"), `${nodes.filter(({ state }) => state === "up").length} of ${nodes.length} up`);
  showList(find("#nodes ul"), nodes, { make: () => fromTemplate("node"), update: showNode });
}

function showNode({ parts }, node) {
  const isUp = node.state === "up";
  setText(parts.name, printable(node.name));
  setText(parts.state, node.state);
  parts.state.dataset.tone = isUp ? "plain" : "warning";
  setText(
    parts.facts,
    facts(
      printable(node.address),
      isUp && `hop ${seconds(node.hop_seconds)}`,
      isUp && `${bytes(node.link_bytes_per_second)}/s`,
      isUp && `cache ${bytes(node.cache_bytes)} of ${bytes(node.cache_budget_bytes)}`,
    ),
  );
  setText(parts.notice, printable(node.notice ?? ""));
}
