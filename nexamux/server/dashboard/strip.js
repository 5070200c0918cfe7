// A model's strip: a cell for each layer, then for each range of its output matrix, grouped by device.

import { colourOf } from "./colours.js";
import { deviceName } from "./devices.js";
import { fromTemplate, setColour, setText, showList } from "./dom.js";
import { printable } from "./format.js";

const PLACES = {
  device: "on the device",
  partly: "on the device but for some experts",
  host: "in host RAM",
  file: "in the file",
};

export function showStrip(strip, model, status) {
  const layers = model.unit_tiers.slice(0, model.layers);
  const counts = Object.entries(PLACES)
    .filter(([tier]) => tier !== "partly" || layers.includes(tier))
    .map(([tier, place]) => `${layers.filter((t) => t === tier).length} ${place}`);
  const ariaLabel = `Layers of ${printable(model.name)}: ${counts.join(", ")}`;
  Object.assign(strip, { className: "strip", role: "img", ariaLabel });
  setColour(strip, colourOf(model.name));
  const unplaced = { first_unit: 0, stop_unit: model.unit_tiers.length };
  const placed = model.placements.filter(({ replica }) => !replica);
  showList(strip, placed.length ? placed : [unplaced], {
    make: () => fromTemplate("share"),
    update(share, { device, first_unit: first, stop_unit: stop }) {
      share.style.setProperty("--units", stop - first);
      setText(
        share.parts.device,
        status.devices.length > 1 && device !== undefined ? deviceName(status, device) : "",
      );
      showList(share.parts.cells, model.unit_tiers.slice(first, stop), {
        make: () => document.createElement("i"),
        update: (cell, tier, index) => showCell(cell, tier, first + index, model.layers),
      });
    },
  });
}

function showCell(cell, tier, unit, layers) {
  const title = `${unit < layers ? `Layer ${unit}` : "Output matrix"}: ${PLACES[tier]}`;
  if (cell.title === title) return;
  cell.title = title;
  cell.dataset.tier = tier;
  cell.classList.toggle("output", unit === layers);
}
