// The list of models, with their buttons.

import { post } from "./api.js";
import { colourOf, inUse } from "./colours.js";
import { find, fromTemplate, setColour, setText, showList } from "./dom.js";
import { bytes, facts, number, printable, speed, sum } from "./format.js";
import { hurry } from "./pace.js";
import { showStrip } from "./strip.js";

// Of more than this, those in use come first, and the rest wait behind a button.
const FEW = 8;

const filter = find("#filter");
const showAll = find("#show-all");
let expanded = false;
let latest;

export function showModels(status) {
  latest = status;
  const many = status.models.length > FEW;
  const typed = many ? filter.value.trim().toLowerCase() : "";
  const matching = status.models.filter(({ name }) => name.toLowerCase().includes(typed));
  const used = matching.filter(inUse);
  const ordered = many ? [...used, ...matching.filter((model) => !inUse(model))] : matching;
  const fewest = Math.max(FEW, used.length);
  const shown = expanded ? ordered : ordered.slice(0, fewest);
  showList(find("#model-list"), shown, { key: ({ name }) => name, make: makeRow, update: showRow });

  filter.hidden = !many;
  showAll.hidden = ordered.length <= fewest;
  find("#no-models").hidden = Boolean(status.models.length || status.unread);
  find("#models > footer").hidden = !many && !status.unread;
  setText(showAll, expanded ? "Show fewer" : `Show all ${ordered.length}`);
  setText(
    find("#model-count"),
    facts(
      many && `Showing ${shown.length} of ${status.models.length}`,
      status.unread && `${status.unread} more still being read`,
    ),
  );
}

function makeRow({ name }) {
  const row = fromTemplate("model");
  const { load, unload, pin, error, actions } = row.parts;
  const act =
    (button, path, fields = () => ({})) =>
    async () => {
      if (button.ariaDisabled === "true") return;
      setText(error, "");
      button.ariaBusy = button.ariaDisabled = "true";
      hurry();
      await post(path, { model: name, ...fields() }).catch(({ message }) =>
        setText(error, printable(message)),
      );
      button.ariaBusy = null;
      hurry();
    };
  actions.ariaLabel = printable(name);
  load.onclick = act(load, "models/load");
  unload.onclick = act(unload, "models/unload");
  pin.onclick = act(pin, "models/set", () => ({ pin: !row.pinned }));
  return row;
}

function showRow(row, model) {
  const { parts } = row;
  row.pinned = model.pinned;
  setColour(row, colourOf(model.name));
  setText(parts.name, printable(model.name));
  setText(parts.speed, speed(model.decode_speed));
  parts.pace.hidden = !model.decode_speed;
  setText(
    parts.facts,
    facts(
      `${bytes(model.resident_bytes)} of ${bytes(model.weight_bytes)} resident`,
      model.kv_bytes && `KV ${bytes(model.kv_bytes)}`,
      model.spilled_bytes && `${bytes(model.spilled_bytes)} of KV spilled`,
      model.context_length && `context ${number(model.context_length)}`,
      model.priority && `priority ${model.priority}`,
      model.ttl !== null && `TTL ${model.ttl} s`,
    ),
  );
  showStrip(parts.strip, model, latest);
  showBadges(parts.badges, model);
  showPrefill(parts, model);
  setText(parts.pin, model.pinned ? "Unpin" : "Pin");
  allow(parts.load, model.context_length && model.resident_bytes < model.weight_bytes);
  allow(
    parts.unload,
    !model.pinned && (model.resident_bytes || model.kv_bytes || model.unit_tiers.includes("host")),
  );
  allow(parts.pin, model.pinned || model.context_length);
}

/** Not `disabled`, which would drop the keyboard's focus. */
function allow(button, allowed) {
  button.ariaDisabled = String(!allowed || button.ariaBusy === "true");
}

function showBadges(parent, model) {
  const badges = [
    model.running && [`${model.running} running`, "active"],
    model.queued && [`${model.queued} queued`, "warning"],
    model.replicas > 1 && [`${model.replicas} replicas`, "plain"],
    model.pinned && ["Pinned", "plain"],
    !model.context_length && ["Needs a larger budget", "warning"],
  ];
  showList(parent, badges.filter(Boolean), {
    make: () => Object.assign(document.createElement("span"), { className: "badge" }),
    update(badge, [text, tone]) {
      setText(badge, text);
      badge.dataset.tone = tone;
    },
  });
}

function showPrefill({ prefill, reading, meter }, { prefills, prefill_speed: rate }) {
  const done = sum(prefills, (prompt) => prompt.done_tokens);
  const total = sum(prefills, (prompt) => prompt.prompt_tokens);
  prefill.hidden = !total;
  meter.value = done / Math.max(total, 1);
  setText(reading, facts(`Read ${number(done)} of ${number(total)} tokens`, rate && `${speed(rate)} tok/s`));
}

filter.oninput = () => showModels(latest);
showAll.onclick = () => {
  expanded = !expanded;
  showModels(latest);
};
